//! The code keeps to the table of modules in the architecture page.

mod imports;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use self::imports::{ModulePath, named_in};

const SHARED: [&str; 3] = ["prefix", "formats", "runtime"];
const WITHOUT_IO: [&str; 5] = ["dispatch", "routing", "policies", "engine", "trace/schedule"];
const WITHOUT_HTTP: [&str; 2] = ["proxy/picker", "proxy/request"];
const WITHOUT_RINGS: [&str; 6] =
    ["proxy", "report", "trace/read", "cli/compare", "gpu", "routing/costs"];

/// Each file of a module, with its text up to its tests.
fn sources(module: &str) -> Vec<(String, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let files = walkdir::WalkDir::new(&root).into_iter().map(|entry| entry.unwrap().into_path());
    let source = |path: PathBuf| {
        path.extension().filter(|&extension| extension == "rs")?;
        let name = path.strip_prefix(&root).ok()?.with_extension("");
        let text = std::fs::read_to_string(&path).ok()?;
        let code = text.replace("pub(super) mod tests {", "mod tests {");
        let code = code.split("#[cfg(test)]\nmod tests {").next()?.to_owned();
        (name.starts_with(module) && !name.iter().any(|part| part == "tests"))
            .then(|| (name.display().to_string(), code))
    };
    let sources: Vec<_> = files.filter_map(source).collect();
    assert!(!sources.is_empty(), "{module}");
    sources
}

fn module_of(file: &str) -> ModulePath {
    file.trim_end_matches("/mod").split('/').map(str::to_owned).collect()
}

#[test]
fn each_module_uses_only_what_its_row_allows() {
    let page = include_str!("../../../docs/architecture.md");
    let table = page.lines().skip_while(|line| !line.starts_with("| Module"));
    let rows = table.skip(2).take_while(|line| line.starts_with('|'));
    let rows: Vec<Vec<&str>> =
        rows.map(|row| row.split('`').skip(1).step_by(2).collect()).collect();
    assert!(rows.len() > 10);
    for row in rows.into_iter().chain(SHARED.map(|module| vec![module])) {
        for (file, code) in sources(row[0]) {
            for path in named_in(&module_of(&file), &code) {
                let used = path.first().map_or("the crate's root", String::as_str);
                assert!(row.contains(&used) || SHARED.contains(&used), "{file} uses `{used}`");
            }
        }
    }
}

/// What is left of a graph when everything that leads to no ring has been taken away.
fn in_rings(mut uses: BTreeMap<ModulePath, BTreeSet<ModulePath>>) -> Vec<String> {
    while let Some(leaf) = uses
        .iter()
        .find(|(user, used)| used.iter().all(|one| one == *user || !uses.contains_key(one)))
    {
        uses.remove(&leaf.0.clone());
    }
    uses.keys().map(|module| module.join("::")).collect()
}

#[test]
fn no_files_or_folders_import_one_another_in_a_ring() {
    for folder in WITHOUT_RINGS {
        let sources = sources(folder);
        let files: BTreeSet<_> = sources.iter().map(|(file, _)| module_of(file)).collect();
        for depth in [module_of(folder).len() + 1, usize::MAX] {
            let owner = |path: &ModulePath| {
                let prefixes =
                    (0..=path.len().min(depth)).rev().map(|length| path[..length].to_vec());
                prefixes.into_iter().find(|prefix| files.contains(prefix))
            };
            let mut uses = BTreeMap::<_, BTreeSet<_>>::new();
            for (file, code) in &sources {
                let module = module_of(file);
                let used = named_in(&module, code);
                uses.entry(owner(&module).unwrap())
                    .or_default()
                    .extend(used.iter().filter_map(owner));
            }
            assert!(uses.values().any(|used| used.len() > 1));
            assert_eq!(in_rings(uses), [""; 0]);
        }
    }
}

#[test]
fn the_picker_and_the_record_know_nothing_of_http() {
    for (file, code) in WITHOUT_HTTP.into_iter().flat_map(sources) {
        for word in ["http::", "http_body", "axum", "hyper", "transport", "frontend"] {
            assert!(!code.contains(word), "{file} uses {word}");
        }
    }
}

#[test]
fn the_state_machines_touch_no_clock_socket_or_file() {
    for (file, code) in WITHOUT_IO.into_iter().flat_map(sources) {
        for word in [
            "Instant",
            "SystemTime",
            "Clock",
            "tokio",
            "std::fs",
            "std::net",
            "rand::random",
            "rand::rng",
            "serde_json",
        ] {
            assert!(!code.contains(word), "{file} uses {word}");
        }
    }
}
