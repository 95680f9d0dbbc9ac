//! TLS to clients and to workers. The TLS worker is a second router in front of a plain one.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use crate::rig::*;
use crate::support::Scratch;

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    /// Writes `cert.pem` and `key.pem`.
    fn certify(&self, name: &str, here: &Scratch) {
        let key = KeyPair::generate().unwrap();
        let params = CertificateParams::new([name.to_owned()]).unwrap();
        here.write("cert.pem", params.signed_by(&key, &self.0).unwrap().pem());
        here.write("key.pem", key.serialize_pem());
    }

    fn router(&self, name: &str, worker: &Fake) -> Router {
        let here = Scratch::new();
        self.certify(name, &here);
        let flags = "--tls-cert cert.pem --tls-key key.pem";
        Router::start(here, &format!("serve --worker-urls {} {flags}", worker.url))
    }

    /// A connection that trusts only this authority.
    fn connect(&self, router: &Router) -> Connection {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone()).unwrap();
        #[allow(deprecated, reason = "it is the provider that the binary is built with")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        let tls = ClientConnection::new(config.into(), "127.0.0.1".try_into().unwrap()).unwrap();
        Connection::over(StreamOwned::new(tls, Connection::socket(&router.address)))
    }
}

#[test]
fn clients_are_served_over_tls_and_a_reload_renews_the_certificate() {
    let (old, new, worker) = (Authority::new(), Authority::new(), Fake::new());
    let router = old.router("127.0.0.1", &worker);
    // Neither a silent connection nor one in plain text gets in the way.
    let _others = (Connection::to(&router.address), router.open(&chat("plain")));
    let mut reply = old.connect(&router).send(&stream("hi")).reply();
    assert_eq!(reply.text(), [TOKEN, DONE].concat());

    router.here.write("key.pem", "half written");
    router.admin(&post("/reload", "")).refused(400, "key.pem");
    old.connect(&router).send(&chat("hi")).reply().ok();

    new.certify("127.0.0.1", &router.here);
    router.admin(&post("/reload", "")).ok();
    new.connect(&router).send(&chat("hi")).reply().ok();
    reply.reuse().send(&chat("hi")).reply().ok();
    assert_eq!(worker.count(), 4);
}

#[test]
fn a_reload_that_is_refused_leaves_the_certificate() {
    let old = Authority::new();
    let here = Scratch::new();
    let settings = "worker_urls = []\ntls_cert = 'cert.pem'\ntls_key = 'key.pem'";
    old.certify("127.0.0.1", &here);
    here.write("w.toml", settings);
    let router = Router::start(here, "serve --config w.toml");
    Authority::new().certify("127.0.0.1", &router.here);
    router.here.write("w.toml", format!("{settings}\nworker_file = 'gone.toml'"));
    router.admin(&post("/reload", "")).refused(400, "gone.toml");
    old.connect(&router).send(&get("/health")).reply().ok();
}

#[test]
fn a_worker_that_a_reload_finds_by_another_name_is_held_to_that_one() {
    let authority = Authority::new();
    let worker = Fake::new();
    let here = Scratch::new();
    let secure = authority.router("localhost", &worker);
    let by_ip = format!("worker_dns = 'https://{}'\nca_cert = 'ca.pem'", secure.address);
    here.write("ca.pem", authority.0.pem());
    here.write("w.toml", &by_ip);
    let router = Router::start(here, "serve --config w.toml");
    assert_eq!(router.each("state"), ["down"]);
    router.here.write("w.toml", by_ip.replace("127.0.0.1", "localhost"));
    router.admin(&post("/reload", "")).ok();
    assert_eq!(router.each("state"), ["serving"]);
}

#[test]
fn a_worker_is_used_only_if_a_trusted_authority_vouches_for_its_name() {
    let authority = Authority::new();
    let worker = Fake::new();
    for (name, flags, fault) in [
        ("127.0.0.1", "--ca-cert ca.pem", None),
        ("127.0.0.1", "", Some("UnknownIssuer")),
        ("other.test", "--ca-cert ca.pem", Some("not valid for name")),
    ] {
        let secure = authority.router(name, &worker);
        let here = Scratch::new();
        here.write("ca.pem", authority.0.pem());
        let flags = format!("serve --worker-urls https://{} {flags}", secure.address);
        let router = Router::start(here, &flags);
        let mut reply = router.send(&stream("hi"));
        match fault {
            None => assert_eq!(reply.text(), [TOKEN, DONE].concat()),
            Some(cause) => {
                reply.refused(503, cause);
                router.await_log(cause);
            }
        }
    }
    assert_eq!(worker.count(), 1);
}

#[test]
fn a_worker_that_is_found_by_a_name_must_have_that_names_certificate() {
    let authority = Authority::new();
    let worker = Fake::new();
    for (name, state) in [("localhost", "serving"), ("127.0.0.1", "down")] {
        let secure = authority.router(name, &worker);
        let here = Scratch::new();
        here.write("ca.pem", authority.0.pem());
        let url = format!("https://{}", secure.address);
        let by_name = url.replace("127.0.0.1", "localhost");
        let router = Router::start(here, &format!("serve --worker-dns {by_name} --ca-cert ca.pem"));
        assert_eq!([router.each("url"), router.each("state")], [[&*url], [state]]);
        assert_eq!(router.send(&chat("hi")).status == 200, state == "serving");
    }
}

#[test]
fn a_wrong_file_is_named_at_the_start() {
    let here = Scratch::new();
    Authority::new().certify("127.0.0.1", &here);
    here.write("other.pem", KeyPair::generate().unwrap().serialize_pem());
    for (flags, cause) in [
        ("--tls-cert cert.pem", "--tls-key"),
        ("--tls-cert gone.pem --tls-key key.pem", "gone.pem"),
        ("--tls-cert key.pem --tls-key key.pem", "key.pem: it holds no certificate"),
        ("--tls-cert cert.pem --tls-key cert.pem", "cert.pem: it holds no private key"),
        ("--tls-cert cert.pem --tls-key other.pem", "other.pem: it is not the key of cert.pem"),
        ("--ca-cert key.pem", "key.pem: it holds no certificate"),
    ] {
        here.fails(&format!("serve --worker-urls --port 0 --prometheus-port 0 {flags}"), 2, cause);
    }
}
