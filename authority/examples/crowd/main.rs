//! Makes a test region trust a large mesh: `crowd REGION_DIR [REGIONS]`, with 2,000 regions by default.
//!
//! The region must be serving. It joins a short-lived global on loopback, and keeps what it learnt when that is gone.
//! Its brokers then get every region at their next refresh, as do agents of the tenant `everywhere`.

mod peer;

use std::error::Error;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use tenantry_authority::{Authority, Role, Settings};
use tenantry_core::TenantSet;

fn main() -> Result<(), Box<dyn Error>> {
    let mut args = std::env::args().skip(1);
    let region = Authority::open_as(args.next().ok_or("usage: crowd REGION_DIR [REGIONS]")?, Role::Region)?;
    let count = args.next().map_or(Ok(2000), |count| count.parse())?;

    let (dir, socket) = (tempfile::tempdir()?, TcpListener::bind("127.0.0.1:0")?);
    let settings = Settings::new(format!("https://{}", socket.local_addr()?).parse()?);
    let global = Authority::init_global(dir.path(), &"crowd-hub".parse()?, settings)?;
    let _server = global.serve(socket.into())?;
    peer::Crowd::join(&global, count, 5)?;
    region.join(&global.invite(Role::Region, &region.status()?.name, TenantSet::All, Some(600))?, &TenantSet::All)?;

    let start = Instant::now();
    while region.status()?.regions.iter().filter(|region| region.record_age.is_some()).count() <= count {
        if start.elapsed() > Duration::from_secs(120) {
            return Err("the region has not fetched the records; is it serving?".into());
        }
        std::thread::sleep(Duration::from_millis(200));
    }
    println!("the region trusts {count} others");
    Ok(())
}
