//! Notices a background task or thread that dies.
//!
//! A router that went on without its probes or its timer would look healthy and serve badly, so a
//! death ends the process, for whatever started it to start it again.

use std::convert::Infallible;
use std::sync::Arc;

use tokio::sync::SetOnce;
use tokio::task::JoinHandle;

#[derive(Debug, Clone, Default)]
pub(crate) struct Supervisor {
    first_to_die: Arc<SetOnce<&'static str>>,
}

/// Reports a death if a panic drops it, so it is kept by the task or thread that it stands for.
#[derive(Debug)]
pub(crate) struct PanicGuard {
    supervisor: Supervisor,
    name: &'static str,
}

impl Drop for PanicGuard {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let _ = self.supervisor.first_to_die.set(self.name);
        }
    }
}

impl Supervisor {
    pub fn guard(&self, name: &'static str) -> PanicGuard {
        PanicGuard { supervisor: self.clone(), name }
    }

    /// Starts a task on the current runtime.
    pub fn spawn<T: Send + 'static>(
        &self,
        name: &'static str,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        let guard = self.guard(name);
        tokio::spawn(async move {
            let _guard = guard;
            task.await
        })
    }

    /// The same for a task that the router can't do without, whose type says that it never ends.
    pub fn keep(
        &self,
        name: &'static str,
        task: impl Future<Output = Infallible> + Send + 'static,
    ) -> JoinHandle<Infallible> {
        self.spawn(name, task)
    }

    /// Waits for a death, and says whose.
    pub async fn death(&self) -> &'static str {
        self.first_to_die.wait().await
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_task_that_panics_is_named_and_one_that_ends_or_is_stopped_is_not() {
        let supervisor = Supervisor::default();
        supervisor.spawn("ends", async {}).await.unwrap();
        let stopped = supervisor.keep("is stopped", std::future::pending());
        stopped.abort();
        assert!(stopped.await.is_err() && supervisor.death().now_or_never().is_none());
        supervisor.keep("panics", async { panic!("on purpose") });
        assert_eq!(supervisor.death().await, "panics");
    }

    #[tokio::test]
    async fn a_thread_that_panics_is_named() {
        let supervisor = Supervisor::default();
        let guard = supervisor.guard("thread");
        std::thread::spawn(move || panic!("on purpose, holding {guard:?}"));
        assert_eq!(supervisor.death().await, "thread");
    }
}
