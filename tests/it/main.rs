//! The `warmlane` binary, used as a user would, over real sockets on loopback.
#![expect(clippy::unwrap_used, reason = "a helper that fails should fail its test")]

mod bench;
mod compare;
mod layers;
mod manual;
mod released;
mod rig;
mod serve;
mod support;
mod traces;
mod unlucky;
