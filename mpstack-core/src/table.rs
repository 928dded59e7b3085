//! The hash table for keys that peers choose.

use std::collections::HashMap;

use foldhash::fast::FixedState;

/// Hashed with a key from the endpoint's seed, so peers cannot aim for collisions.
pub(crate) type Table<K, V> = HashMap<K, V, FixedState>;
