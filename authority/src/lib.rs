//! The region and global services.
