//! Starting the servers that a test needs.

use std::process::Command;

use applyonce_process::{ChildGuard, PortReservation};

/// Spawns `command`, and panics with the program's name if that fails.
#[track_caller]
pub fn spawn_child(command: &mut Command) -> ChildGuard {
    match command.spawn() {
        Ok(child) => ChildGuard(child),
        Err(error) => panic!("cannot spawn {}: {error}", command.get_program().display()),
    }
}

/// Reserves `count` consecutive free ports until this process exits, and returns the first.
#[track_caller]
pub fn reserve_ports(count: u16) -> u16 {
    Box::leak(Box::new(PortReservation::new(count).unwrap())).first_port
}
