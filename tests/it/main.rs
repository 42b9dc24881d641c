//! The real binary, on loopback, through its real listeners.

mod harness;

mod access;
mod applications;
mod bridges;
mod cli;
mod clients;
mod cluster;
mod console;
mod delivery;
mod device_manager;
mod firmware;
mod full_disk;
mod gateways;
mod lifecycle;
mod limits;
mod pubsub;
mod push;
mod simulated;
mod strangers;
