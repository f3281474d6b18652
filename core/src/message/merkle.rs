//! The Merkle tree of a batch. Leaves are the bodies' digests; a node without a sibling moves up unchanged.

use super::MAX_BATCH;
use crate::Fingerprint;

type Hash = [u8; 32];
/// What a parent is the digest of: the byte 1, then its two children.
type Children = [u8; 65];

const MAX_DEPTH: usize = MAX_BATCH.ilog2() as usize;

fn children(left: &Hash, right: &Hash) -> Children {
    let mut input = [1; 65];
    input[1..33].copy_from_slice(left);
    input[33..].copy_from_slice(right);
    input
}

/// Every level of a tree, leaves first.
pub(super) struct Tree(Vec<Vec<Hash>>);

impl Tree {
    pub(super) fn new(leaves: Vec<Hash>) -> Self {
        let parent = |pair: &[Hash]| match pair {
            [left, right] => Fingerprint::of(&children(left, right)).0,
            alone => alone[0],
        };
        let above = |level: &Vec<Hash>| (level.len() > 1).then(|| level.chunks(2).map(parent).collect());
        Self(std::iter::successors(Some(leaves), above).collect())
    }

    /// The root, which a tree without leaves lacks.
    pub(super) fn root(&self) -> Option<&Hash> {
        self.0.last()?.first()
    }

    /// The siblings on the way from a leaf to the root.
    pub(super) fn proof(&self, index: usize) -> Vec<u8> {
        let mut proof = Vec::with_capacity(32 * self.0.len());
        for sibling in self.0.iter().enumerate().filter_map(|(height, level)| level.get((index >> height) ^ 1)) {
            proof.extend_from_slice(sibling);
        }
        proof
    }
}

/// Follows proofs to their roots. It remembers the last digest that it took at each height, and neighbours share
/// most of their path, so a batch that is read in order costs one digest a message.
#[derive(Default)]
pub(super) struct ProofChecker([Option<(Children, Hash)>; MAX_DEPTH]);

impl ProofChecker {
    /// The root that `proof` leads to from leaf `index` of `count`, if the proof has the right length for that place.
    pub(super) fn root(&mut self, leaf: Hash, index: usize, count: usize, proof: &[u8]) -> Option<Hash> {
        let (siblings, rest) = proof.as_chunks::<32>();
        if index >= count || count > MAX_BATCH || !rest.is_empty() {
            return None;
        }
        let (mut node, mut siblings) = (leaf, siblings.iter());
        for (height, last) in self.0.iter_mut().enumerate() {
            let place = index >> height;
            if place ^ 1 > (count - 1) >> height {
                continue;
            }
            let sibling = siblings.next()?;
            let input = if place.is_multiple_of(2) { children(&node, sibling) } else { children(sibling, &node) };
            node = match last {
                Some((known, parent)) if *known == input => *parent,
                _ => last.insert((input, Fingerprint::of(&input).0)).1,
            };
        }
        siblings.next().is_none().then_some(node)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_holds_for_one_place_and_in_one_spelling() {
        for count in [1, 2, 5, 8] {
            let tree = Tree::new((0..count).map(|leaf| [leaf as u8; 32]).collect());
            let root = |index, count, proof: &[u8]| ProofChecker::default().root([0; 32], index, count, proof);
            let proof = tree.proof(0);
            assert_eq!(root(0, count, &proof).as_ref(), tree.root());
            assert!((count..64).chain([MAX_BATCH]).all(|index| root(index, count, &proof).is_none()));
            assert_eq!(root(0, count, &[&proof[..], &[0]].concat()), None);
        }
        let root = |count| ProofChecker::default().root([0; 32], 0, count, &[0; 32 * MAX_DEPTH]);
        assert!(root(MAX_BATCH).is_some() && root(MAX_BATCH + 1).is_none());
    }
}
