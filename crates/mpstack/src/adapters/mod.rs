//! What other crates need in order to use a stack, each behind the feature of its name.

#[cfg(feature = "axum")]
mod axum;
#[cfg(feature = "hyper")]
mod hyper;

#[cfg(feature = "hyper")]
pub use hyper::HttpConnector;
