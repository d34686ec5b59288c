//! Running servers on loopback: a guard for their processes, and a reservation for their ports.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::ops::{Deref, DerefMut, Range};
use std::process::Child;

/// Below the ephemeral range, so that no outgoing connection takes a port during a restart.
const PORT_RANGE: Range<u16> = 10_000..32_000;
const BLOCK_SIZE: u16 = 32;

/// A [`Child`] that is killed with SIGKILL and reaped on drop.
#[derive(Debug)]
pub struct ChildGuard(pub Child);

impl Deref for ChildGuard {
    type Target = Child;

    fn deref(&self) -> &Child {
        &self.0
    }
}

impl DerefMut for ChildGuard {
    fn deref_mut(&mut self) -> &mut Child {
        &mut self.0
    }
}

impl Drop for ChildGuard {
    fn drop(&mut self) {
        // The process may have exited already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Consecutive loopback ports that no other reservation, in any process, gets until it is dropped.
#[derive(Debug)]
pub struct PortReservation {
    /// The lowest of the ports.
    pub first_port: u16,
    /// A listener on the first port of a block is the lock on that block.
    _lock: TcpListener,
}

impl PortReservation {
    /// Reserves `count` free ports.
    ///
    /// # Errors
    ///
    /// If `count` is above 31, or no block has that many free ports.
    pub fn new(count: u16) -> io::Result<Self> {
        if count >= BLOCK_SIZE {
            let message = format!("count is {count}, but must be less than {BLOCK_SIZE}");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let bind = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port));
        let mut lock_ports = Vec::from_iter(PORT_RANGE.step_by(BLOCK_SIZE.into()));
        fastrand::shuffle(&mut lock_ports);
        for lock_port in lock_ports {
            let Ok(lock) = bind(lock_port) else { continue };
            let first_port = lock_port + 1;
            if (first_port..first_port + count).all(|port| bind(port).is_ok()) {
                return Ok(Self { first_port, _lock: lock });
            }
        }
        let message = format!("no {count} consecutive ports are free in {PORT_RANGE:?}");
        Err(io::Error::new(io::ErrorKind::AddrInUse, message))
    }
}
