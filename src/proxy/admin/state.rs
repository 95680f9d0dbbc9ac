//! What the admin routes work with.

use std::sync::Arc;

use crate::proxy::accounting::Accounting;
use crate::proxy::control::Control;
use crate::proxy::fleet::Fleet;
use crate::proxy::frontend::Limiter;
use crate::proxy::series::Series;

pub(crate) struct Admin {
    pub fleet: Arc<Fleet>,
    pub limiter: Arc<Limiter>,
    pub accounting: Arc<Accounting>,
    pub series: Arc<Series>,
    pub control: Control,
}

pub(super) type Shared = axum::extract::State<Arc<Admin>>;
