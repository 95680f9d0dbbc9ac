//! Priorities and tenants among agents that outgrow the pools.

use super::overload::{ONE_ROUTER, agents, h100, mean_e2e};
use super::*;
use crate::report::per_tenant;
use crate::trace::Tags;

fn run(tags_of_session: impl Fn(usize) -> Tags) -> Vec<Record> {
    let mut trace = agents(20).trace;
    for request in &mut trace.requests {
        request.tags = Some(tags_of_session(request.session).into());
    }
    simulate_on(&h100(), "leastdelay", &Workload::new(String::new(), trace), 2, ONE_ROUTER)
}

#[test]
fn a_few_urgent_agents_run_near_their_floor_and_the_rest_are_hardly_later() {
    let is_urgent = |session: usize| session % 10 == 3;
    let plain = run(|_| Tags::default());
    let ranked =
        run(|session| Tags { priority: -i32::from(is_urgent(session)), ..Tags::default() });
    let over_floor = |records: &[Record]| {
        let urgent = Vec::from_iter(records.iter().filter(|r| is_urgent(r.session)).cloned());
        let floor = urgent.iter().filter_map(|record| record.floor_e2e_ms).sum::<f64>();
        mean_e2e(&urgent) * urgent.len() as f64 / floor
    };
    let before = over_floor(&plain);
    let after = over_floor(&ranked);
    assert!(before > 4.0 && after < 0.5 * before, "{before} {after}");
    let end = |records: &[Record]| records.iter().map(|record| record.end_s).fold(0.0, f64::max);
    assert!(end(&ranked) < 1.1 * end(&plain), "{} {}", end(&ranked), end(&plain));
}

#[test]
fn a_tenant_with_twice_the_sessions_gets_no_more_while_both_wait() {
    let tenant = |session: usize| if session.is_multiple_of(3) { "few" } else { "many" };
    let records = run(|session| Tags { tenant: Some(tenant(session).into()), ..Tags::default() });
    let share = per_tenant(&records, None)["few"].contended_share.unwrap();
    assert!((0.4..0.6).contains(&share), "{share}");
}

#[test]
fn one_class_is_served_as_no_class_is() {
    let times = |records: Vec<Record>| Vec::from_iter(records.iter().map(|r| (r.index, r.end_s)));
    let alike = run(|_| Tags { priority: 3, tenant: Some("only".into()), model: None });
    assert!(times(alike) == times(run(|_| Tags::default())));
}
