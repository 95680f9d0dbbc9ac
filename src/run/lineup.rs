//! Each modelled worker's role and profile.

use crate::engine::Profile;
use crate::routing::Role;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Lineup<'a> {
    /// Workers take these in turn.
    pub profiles: &'a [Profile],
    /// The first so many only prefill.
    pub prefill_workers: usize,
    /// Theirs, if it is another.
    pub prefill_profile: Option<&'a Profile>,
}

impl<'a, T: AsRef<[Profile]> + ?Sized> From<&'a T> for Lineup<'a> {
    fn from(profiles: &'a T) -> Self {
        Self { profiles: profiles.as_ref(), prefill_workers: 0, prefill_profile: None }
    }
}

impl<'a> Lineup<'a> {
    pub fn role_of(self, worker: usize) -> Role {
        if worker < self.prefill_workers { Role::Prefill } else { Role::Decode }
    }

    pub fn profile_of(self, worker: usize) -> &'a Profile {
        let own = self.prefill_profile.filter(|_| self.role_of(worker) == Role::Prefill);
        own.unwrap_or_else(|| &self.profiles[worker % self.profiles.len()])
    }
}
