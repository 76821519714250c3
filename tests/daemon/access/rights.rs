//! Every route with every kind of token, and with none. The routes come from the daemon's own
//! table, so a new one is tried without a word being added here.

use serde_json::{Value, json};

use super::support::{LISTEN, link_code, sign_in, token, write_secrets};
use crate::harness::{Client, Daemon, Reply};

/// The only routes that anybody may call. The second checks a link's code itself.
const PUBLIC: [&str; 2] = ["GET /healthz", "POST /v1/session"];
/// The only route that needs a token, and no right.
const ANY_TOKEN: [&str; 1] = ["GET /v1/caller"];
/// The only routes that take a POST from somebody who may not operate.
const POSTS: [&str; 4] =
    ["/v1/pools/{pool}/tasks", "/v1/pools/{pool}/batch", "/v1/outcomes", "/v1/links"];
/// The only routes that name no pool or task, and are open to a token for some pools.
const NARROWED: [&str; 6] =
    ["/v1/caller", "/v1/links", "/v1/status", "/v1/tasks", "/v1/outcomes", "/metrics"];

const RIGHTS: [&str; 4] = ["submit", "read", "operate", "metrics"];
const NEAR: &str = "near";
const FAR: &str = "far-pool";

struct Holder {
    name: String,
    client: Client,
    rights: Vec<&'static str>,
    is_limited: bool,
    is_sign_in: bool,
    own_task: Option<String>,
}

impl Holder {
    fn new(name: &str, client: Client, rights: &[&'static str], is_limited: bool) -> Self {
        let mut rights = rights.to_vec();
        rights.extend(rights.contains(&"operate").then_some("read"));
        let own_task = rights.contains(&"submit").then(|| client.submit(NEAR, name));
        Self { name: name.into(), client, rights, is_limited, is_sign_in: false, own_task }
    }

    fn sees(&self, pool: &str, id: &str) -> bool {
        let is_own = self.own_task.as_deref() == Some(id);
        (pool == NEAR || !self.is_limited) && (is_own || self.rights.contains(&"read"))
    }
}

struct Route {
    method: String,
    path: String,
    /// A caller needs one of these, if there are any.
    rights: Vec<String>,
    is_public: bool,
}

impl Route {
    fn name(&self) -> String {
        format!("{} {}", self.method, self.path)
    }

    fn call(&self, client: &Client, pool: &str, id: &str) -> Reply {
        let path = self.path.replace("{pool}", pool).replace("{id}", id);
        assert!(!path.contains('{'), "nothing checks the parameter of {path}");
        let body = match path.as_str() {
            "/v1/outcomes" => json!({"ids": [id], "output": true}).to_string(),
            _ => String::new(),
        };
        client.request(&self.method, &path, &[], body)
    }

    /// The status with which it must refuse, if it must.
    fn refusal(&self, holder: &Holder, pool: &str, id: &str) -> Option<u16> {
        let has_right = self.rights.iter().any(|right| holder.rights.contains(&right.as_str()));
        if !(has_right || self.rights.is_empty()) || (holder.is_sign_in && self.path == "/v1/links")
        {
            Some(403)
        } else if self.path.contains("{id}") {
            (!holder.sees(pool, id)).then_some(404)
        } else if self.path.contains("{pool}") {
            // A total is a setting, and those are changed only with a token for all pools.
            (holder.is_limited && (pool != NEAR || self.path.ends_with("/totals"))).then_some(403)
        } else {
            (holder.is_limited && !NARROWED.contains(&self.path.as_str())).then_some(403)
        }
    }
}

fn routes(daemon: &Daemon) -> Vec<Route> {
    let (spec, mut routes) = (daemon.get("/openapi.json").expect(200).json(), Vec::new());
    for (path, methods) in spec["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap() {
            let ways = operation["security"].as_array().expect("a route declares its rights");
            let rights = ways.iter().filter_map(|way| way["token"][0].as_str().map(String::from));
            routes.push(Route {
                method: method.to_uppercase(),
                path: path.clone(),
                rights: rights.collect(),
                is_public: ways.contains(&json!({})),
            });
        }
    }
    assert!(routes.len() >= 22, "{spec}");
    routes
}

/// A daemon with a token for each right, one for them all, and each again for one pool only.
fn start() -> (Daemon, Vec<Holder>) {
    let mut file = format!("{LISTEN}\n");
    for pool in [NEAR, FAR] {
        file += &format!("pools.{pool} = {{ workers = 1, command = ['cat'] }}\n");
    }
    let mut kinds = Vec::new();
    for rights in RIGHTS.chunks(1).chain([&RIGHTS[..]]) {
        for is_limited in [false, true] {
            let name = format!("{}-{}", rights.join("-"), if is_limited { NEAR } else { "all" });
            file += &token(&name, rights, is_limited.then_some(&[NEAR]));
            kinds.push((name, rights, is_limited));
        }
    }
    let mut daemon = Daemon::new(&file);
    write_secrets(&daemon, kinds.iter().map(|(name, ..)| name.as_str()));
    daemon.serve();
    let mut holders = vec![Holder::new("owner", daemon.tcp(), &RIGHTS, false)];
    for (name, rights, is_limited) in kinds {
        holders.push(Holder::new(&name, daemon.holder(&name), rights, is_limited));
    }
    for (maker, query, rights, is_limited) in [
        (daemon.tcp(), "", "operate", false),
        (daemon.tcp(), "read_only=true", "read", false),
        (daemon.holder("read-all"), "read_only=false", "read", false),
        (daemon.holder("operate-near"), "", "operate", true),
    ] {
        let session = sign_in(&daemon, &link_code(&maker, query));
        let holder = Holder::new(&format!("a sign-in to {rights}"), session, &[rights], is_limited);
        holders.push(Holder { is_sign_in: true, ..holder });
    }
    (daemon, holders)
}

#[test]
fn no_route_declares_less_than_its_kind_needs() {
    let daemon = Daemon::start("[pools]");
    for route in routes(&daemon) {
        let (name, rights) = (route.name(), &route.rights);
        assert_eq!(route.is_public, PUBLIC.contains(&name.as_str()), "{name}");
        assert_eq!(
            rights.is_empty(),
            route.is_public || ANY_TOKEN.contains(&name.as_str()),
            "{name}"
        );
        if !route.is_public && route.method != "GET" && !POSTS.contains(&route.path.as_str()) {
            assert_eq!(rights, &["operate"], "{name}");
        }
        // A copy of the journal costs disk, although a GET asks for it.
        assert!(route.path != "/v1/backup" || rights == &["operate"]);
    }
}

#[test]
fn every_route_refuses_whoever_has_no_token_in_effect() {
    let (daemon, holders) = start();
    let unused_code = link_code(&daemon.tcp(), "");
    let id = holders[0].own_task.as_ref().unwrap();
    for route in routes(&daemon) {
        for given in [None, Some("not-the-secret-of-any-token"), Some(unused_code.as_str())] {
            let is_let_in = route.name() == "GET /healthz"
                || (route.name() == "POST /v1/session" && given == Some(&unused_code));
            let reply = route.call(&daemon.with_token(given), NEAR, id);
            assert_eq!(reply.status, if is_let_in { 200 } else { 401 }, "{}", route.name());
        }
    }
}

#[test]
fn every_route_gives_each_kind_of_token_its_own_rights_and_nothing_of_anybody_else() {
    let (daemon, holders) = start();
    let mut tasks = Vec::new();
    for pool in [NEAR, FAR] {
        tasks.push((
            pool,
            daemon.submit_with(pool, &format!("key=hidden-{pool}"), format!("hidden-{pool}")),
        ));
    }
    // The status now has a change and a refusal that name the other pool.
    let file = daemon.read("pool.toml");
    let resized = |to: &str| {
        file.replace(&format!("{FAR} = {{ workers = 1"), &format!("{FAR} = {{ workers = {to}"))
    };
    daemon.reconfigure(&resized("2")).expect(200);
    daemon.reconfigure(&resized("-1")).expect(422);

    for route in routes(&daemon).iter().filter(|route| !route.is_public) {
        for holder in &holders {
            let own = holder.own_task.clone().map(|id| (NEAR, id));
            for (pool, id) in tasks.iter().chain(&own) {
                daemon.wait(id);
                let reply = route.call(&holder.client, pool, id);
                let (text, code) = (reply.text(), serde_json::from_slice::<Value>(&reply.body));
                let case = format!("{} for {pool} by {}: {text}", route.name(), holder.name);
                let code = code.unwrap_or_default()["code"].clone();
                let is_refused = matches!(reply.status, 401 | 403) || code == "unknown_task";
                assert_eq!(
                    is_refused.then_some(reply.status),
                    route.refusal(holder, pool, id),
                    "{case}"
                );
                assert!(reply.status < 500, "{case}");
                if holder.is_limited && !is_refused {
                    assert!(!text.contains(FAR), "{case}");
                }
                if !holder.rights.contains(&"read") {
                    assert!(!text.contains("hidden-"), "{case}");
                }
            }
        }
    }
}
