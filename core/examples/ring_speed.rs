//! The yardstick of the signing benchmarks: bare ring P-256 over a 1 KiB body.
//!
//! For each line `sign N` or `verify N` on standard input, it does that N times and prints the nanoseconds that one
//! took. So a benchmark in any language can alternate with it in one run.

use std::hint::black_box;
use std::time::Instant;

use ring::rand::SystemRandom;
use ring::signature::{
    ECDSA_P256_SHA256_FIXED, ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair, UnparsedPublicKey,
};

fn main() {
    let (random, body) = (SystemRandom::new(), [7; 1024]);
    let pkcs8 = EcdsaKeyPair::generate_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &random).unwrap();
    let pair = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, pkcs8.as_ref(), &random).unwrap();
    let public = UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, pair.public_key());
    for line in std::io::stdin().lines().map(Result::unwrap) {
        let (operation, count) = line.split_once(' ').expect("give `sign N` or `verify N`");
        let count: u32 = count.parse().unwrap();
        let signature = pair.sign(&random, &body).unwrap();
        let start = Instant::now();
        for _ in 0..count {
            match operation {
                "sign" => _ = black_box(pair.sign(&random, black_box(&body)).unwrap()),
                "verify" => public.verify(black_box(&body), signature.as_ref()).unwrap(),
                _ => panic!("give `sign N` or `verify N`"),
            }
        }
        println!("{}", (start.elapsed() / count).as_nanos());
    }
}
