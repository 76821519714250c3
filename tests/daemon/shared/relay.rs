//! A way to NATS on which a test can hold up what NATS sends.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread::spawn;

use parking_lot::Mutex;

use super::Nats;

pub struct Relay {
    pub url: String,
    /// While this is locked, the client hears nothing.
    pub hold: Arc<Mutex<()>>,
}

impl Relay {
    /// It serves one connection.
    pub fn to(nats: &Nats) -> Self {
        let (listener, hold) = (TcpListener::bind((nats.host, 0)).unwrap(), Arc::default());
        let relay = Self { url: format!("nats://{}", listener.local_addr().unwrap()), hold };
        let (address, hold) = (nats.urls()[0].replace("nats://", ""), relay.hold.clone());
        spawn(move || {
            let (client, _) = listener.accept().unwrap();
            let server = TcpStream::connect(address).unwrap();
            std::thread::scope(|scope| {
                scope.spawn(|| std::io::copy(&mut &client, &mut &server));
                let mut buffer = [0; 8192];
                while let Ok(size @ 1..) = (&server).read(&mut buffer) {
                    drop(hold.lock());
                    let _ = (&client).write_all(&buffer[..size]);
                }
            });
        });
        relay
    }
}
