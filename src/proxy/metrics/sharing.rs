//! The series of a router that has replicas.

use super::page::{Family, Page};
use crate::proxy::Proxy;

const UP: Family =
    ("warmlane_sharing_up", "1 while this replica's facts pass through Redis within a second.");
const DELAY: Family =
    ("warmlane_sharing_delay_seconds", "How long its last facts took to pass through Redis.");
const ERRORS: Family =
    ("warmlane_sharing_errors_total", "Failed calls to Redis, and entries that can't be read.");
const PEERS: Family = ("warmlane_sharing_peers", "Other replicas that were heard from lately.");

pub(super) fn render(page: &Page, proxy: &Proxy) {
    let Some(sharing) = &proxy.sharing else { return };
    let status = sharing.status(proxy.clock.now());
    page.gauge(UP, &[], f64::from(status.is_up));
    page.gauge(DELAY, &[], status.delay.map(|delay| delay.as_secs_f64()));
    page.counter(ERRORS, &[]).absolute(status.errors);
    let peers = proxy.dispatcher.with_router(|router, now| {
        router.catch_up(now);
        router.live_peers()
    });
    page.gauge(PEERS, &[], peers as f64);
}
