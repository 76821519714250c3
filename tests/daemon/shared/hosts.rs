//! Hosts in network namespaces of their own, on one bridge that leads nowhere else.

use std::fs::File;
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::process::Command;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

/// The bridge's own address, which no partition cuts off.
pub const HUB: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 254);

pub struct Hosts {
    count: usize,
}

fn namespace(host: impl std::fmt::Display) -> String {
    format!("hotpool-{}-{host}", std::process::id())
}

fn ip(args: &str) {
    let ran = Command::new("ip").args(args.split(' ')).output().expect("ip is installed");
    assert!(ran.status.success(), "ip {args}: {}", String::from_utf8_lossy(&ran.stderr));
}

impl Hosts {
    pub fn new(count: usize) -> Self {
        let (hosts, hub) = (Self { count }, namespace("hub"));
        ip(&format!("netns add {hub}"));
        ip(&format!("-n {hub} link add lan up type bridge"));
        ip(&format!("-n {hub} address add {HUB}/24 dev lan"));
        for host in 0..count {
            let name = namespace(host);
            ip(&format!("netns add {name}"));
            ip(&format!("-n {hub} link add to{host} type veth peer name lan netns {name}"));
            ip(&format!("-n {hub} link set to{host} master lan up"));
            ip(&format!("-n {name} address add {}/24 dev lan", hosts.address(host)));
            ip(&format!("-n {name} link set lan up"));
            ip(&format!("-n {name} link set lo up"));
        }
        hosts
    }

    pub fn address(&self, host: usize) -> Ipv4Addr {
        Ipv4Addr::new(10, 77, 0, host as u8 + 1)
    }

    /// Moves the calling thread, and those that it goes on to start, to the bridge.
    pub fn enter_hub(&self) {
        let hub = File::open(format!("/run/netns/{}", namespace("hub"))).unwrap();
        move_into_link_name_space(hub.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
    }

    /// The arguments with which `ip` becomes a program on a host.
    pub fn exec(&self, host: usize) -> [String; 3] {
        ["netns".into(), "exec".into(), namespace(host)]
    }

    /// Silently drops all that the other hosts send to one.
    pub fn cut(&self, host: usize) {
        let chain = format!("type filter hook input priority 0; iif lan ip saddr != {HUB} drop;");
        self.nft(host, &format!("table ip cut {{ chain input {{ {chain} }}; }}"));
    }

    pub fn heal(&self, host: usize) {
        self.nft(host, "delete table ip cut");
    }

    fn nft(&self, host: usize, rules: &str) {
        let ran = Command::new("ip").args(self.exec(host)).args(["nft", rules]).output().unwrap();
        assert!(ran.status.success(), "nft {rules}: {}", String::from_utf8_lossy(&ran.stderr));
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        for name in (0..self.count).map(namespace).chain([namespace("hub")]) {
            let _ = Command::new("ip").args(["netns", "delete", &name]).output();
        }
    }
}
