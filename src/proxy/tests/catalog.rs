//! Rebuilding the catalog visits every worker, so a fleet's start must not do it for each.

use super::*;
use crate::wire::parse_models;

#[tokio::test(start_paused = true)]
async fn workers_that_list_their_models_one_after_another_share_a_few_rebuilds() {
    let rig = Rig::new(1000, "round_robin");
    let registry = &rig.fleet.registry;
    let first_probes = registry.all().into_iter().map(async |worker| {
        tokio::time::sleep(Duration::from_micros(100) * worker.index as u32).await;
        let page = format!(r#"{{"data": [{{"id": "m{}"}}]}}"#, worker.index % 2);
        worker.readings.lock().models = parse_models(page.as_bytes()).map(Into::into);
        registry.models_changed().await;
        registry.catalog.load_full()
    });
    let mut catalogs = futures_util::future::join_all(first_probes).await;
    catalogs.dedup_by(|one, other| Arc::ptr_eq(one, other));
    assert!(catalogs.len() <= 5, "{}", catalogs.len());
    assert_eq!(catalogs.last().unwrap().names().count(), 2);
}
