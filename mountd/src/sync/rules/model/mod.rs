//! An exhaustive check of the rules, against a model of the host.
//!
//! A `world` has a host and a sandbox, and says what each action does to them. Its `ledger` knows who
//! edited what, and by that `judge` rules on every change that a sync makes. `search` tries every
//! order of the actions of one of the `families`, and from each state syncs until both sides agree.
//!
//! `MODEL_DEPTH=2` goes two actions deeper. Each step takes about eight times as long, and makes
//! twenty times the `walks`. With `--show-output`, the tests print how many states they saw.

mod driver;
mod exemption;
mod families;
mod host_tree;
mod judge;
mod ledger;
mod regressions;
mod sandbox;
mod search;
mod tree;
mod walks;
mod world;
