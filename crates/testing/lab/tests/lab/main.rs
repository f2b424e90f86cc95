//! Tests for the lab's own components, on which the validity of its results depends.

mod bench;
mod processes;
mod replies;
mod scenarios;
