//! The console and the demo.
