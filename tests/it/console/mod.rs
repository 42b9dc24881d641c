//! The console and the demo.

mod access;
mod chromium;
mod demo;
mod operator;
mod pages;
mod refused;

const PROJECT: &str = "/projects/farm";
const FLEET: &str = "/projects/farm/locations/local/registries/fleet";
const PUMP: &str = "/projects/farm/locations/local/registries/fleet/devices/pump";
