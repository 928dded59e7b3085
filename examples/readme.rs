//! Has `cargo test` run the Rust program in the README.

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
