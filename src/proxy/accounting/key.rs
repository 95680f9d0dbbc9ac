//! The secret under which ids are hashed in recordings, logs and spans, so that no guess at a prompt
//! or a name can be tested against them. Files can be joined only if they share it.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use ring::digest::{SHA256, digest};
use siphasher::sip::SipHasher24;

use crate::routing::ConversationId;

/// A shorter secret could be found by trying, since rows have an id of their key.
const LEAST_FILE_BYTES: usize = 16;
const MOST_FILE_BYTES: u64 = 4096;

pub(crate) struct RecordKey {
    bytes: Mutex<[u8; 16]>,
    /// The operator chose it, so it is neither given to Redis nor replaced by a replica's.
    pub is_given: bool,
}

/// One that lasts only as long as the process.
impl Default for RecordKey {
    fn default() -> Self {
        Self { bytes: Mutex::new(rand::random()), is_given: false }
    }
}

impl RecordKey {
    pub fn given(path: &Path) -> io::Result<Self> {
        Ok(Self { bytes: Mutex::new(read(path)?), is_given: true })
    }

    /// The key that this user's routers keep between runs.
    pub fn kept() -> io::Result<Self> {
        let nowhere = || io::Error::other("neither XDG_STATE_HOME nor HOME is set");
        let folder = state_folder().ok_or_else(nowhere)?;
        let path = folder.join("record-key");
        let naming = |error| io::Error::other(format!("{}: {error}", path.display()));
        let bytes = create(&folder, &path).and_then(|()| read(&path)).map_err(naming)?;
        Ok(Self { bytes: Mutex::new(bytes), is_given: false })
    }

    /// What logs and spans call a conversation.
    pub(super) fn name_of(&self, conversation: ConversationId) -> String {
        let hasher = SipHasher24::new_with_key(&self.get());
        format!("{:016x}", hasher.hash(&conversation.0.to_le_bytes()))
    }

    pub fn get(&self) -> [u8; 16] {
        *self.bytes.lock()
    }

    pub fn set(&self, bytes: [u8; 16]) {
        *self.bytes.lock() = bytes;
    }
}

/// The first is systemd's.
fn state_folder() -> Option<PathBuf> {
    let below = |(variable, below): (&str, &str)| {
        let first = std::env::split_paths(&std::env::var_os(variable)?).next()?;
        first.is_absolute().then(|| first.join(below))
    };
    [
        ("STATE_DIRECTORY", ".keys"),
        ("XDG_STATE_HOME", "warmlane"),
        ("HOME", ".local/state/warmlane"),
    ]
    .into_iter()
    .find_map(below)
}

/// Links a whole file into place, so that routers which start together read the same one.
fn create(folder: &Path, path: &Path) -> io::Result<()> {
    if path.exists() {
        return Ok(());
    }
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let draft = path.with_added_extension(format!("{:x}", rand::random::<u64>()));
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft)?;
    let linked = writeln!(file, "{:032x}", rand::random::<u128>())
        .and_then(|()| file.sync_all())
        .and_then(|()| fs::hard_link(&draft, path));
    fs::remove_file(draft)?;
    if path.exists() { Ok(()) } else { linked }
}

fn read(path: &Path) -> io::Result<[u8; 16]> {
    let mut secret = Vec::new();
    File::open(path)?.take(MOST_FILE_BYTES).read_to_end(&mut secret)?;
    if secret.trim_ascii().len() < LEAST_FILE_BYTES {
        return Err(io::Error::other(format!(
            "it must hold at least {LEAST_FILE_BYTES} random bytes, as from `openssl rand -hex 16`"
        )));
    }
    let hash = digest(&SHA256, secret.trim_ascii());
    Ok(std::array::from_fn(|index| hash.as_ref()[index]))
}
