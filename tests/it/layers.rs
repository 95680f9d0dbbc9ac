//! The code keeps to the table of modules in the architecture page.

use std::path::Path;

const SHARED: [&str; 6] = ["prefix", "usage", "summary", "clock", "version", "seeded_cases"];
const WITHOUT_IO: [&str; 3] = ["routing", "engine", "trace/schedule"];

/// Each file of a module, with its text up to its tests.
fn sources(module: &str) -> Vec<(String, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let files = walkdir::WalkDir::new(&root).into_iter().map(|entry| entry.unwrap().into_path());
    let source = |path: std::path::PathBuf| {
        let name = path.strip_prefix(&root).ok()?.with_extension("");
        let text = std::fs::read_to_string(&path).ok()?;
        let code = text.split("#[cfg(test)]\nmod tests {").next()?.to_owned();
        (name.starts_with(module) && !name.iter().any(|part| part == "tests"))
            .then(|| (name.display().to_string(), code))
    };
    let sources: Vec<_> = files.filter_map(source).collect();
    assert!(!sources.is_empty(), "{module}");
    sources
}

#[test]
fn each_module_uses_only_what_its_row_allows() {
    let rows =
        include_str!("../../docs/architecture.md").lines().filter(|line| line.starts_with("| `"));
    let rows: Vec<Vec<&str>> =
        rows.map(|row| row.split('`').skip(1).step_by(2).collect()).collect();
    assert!(rows.len() > 10);
    for row in rows.into_iter().chain(SHARED[..5].iter().map(|&module| vec![module])) {
        for (file, code) in sources(row[0]) {
            for path in code.split("crate::").skip(1) {
                let used = path.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
                assert!(row.contains(&used) || SHARED.contains(&used), "{file} uses `{used}`");
            }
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
