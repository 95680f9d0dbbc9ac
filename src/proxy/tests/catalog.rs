//! Rebuilding the catalog visits every worker, so a fleet's start must not do it for each.

use super::*;
use crate::wire::parse_models;

#[tokio::test(start_paused = true)]
async fn workers_that_list_their_models_together_share_one_rebuild() {
    let rig = Rig::new(1000, "round_robin");
    let registry = &rig.fleet.registry;
    let first_probes = registry.all().into_iter().map(async |worker| {
        let page = format!(r#"{{"data": [{{"id": "m{}"}}]}}"#, worker.index % 2);
        worker.state.lock().models = parse_models(page.as_bytes()).map(Into::into);
        registry.models_changed().await;
        registry.catalog.load_full()
    });
    let mut catalogs = futures_util::future::join_all(first_probes).await;
    catalogs.dedup_by(|one, other| Arc::ptr_eq(one, other));
    assert_eq!(catalogs.len(), 1);
    assert_eq!(catalogs[0].serving(Some("m1")).unwrap().fitting(0).unwrap().len(), 500);
}
