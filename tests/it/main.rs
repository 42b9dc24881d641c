//! The real binary, on loopback, through its real listeners.

mod harness;

mod bridges;
mod cli;
mod console;
