//! JSON schemas that some requests carry, and that their replies are held to.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::run::{FileError, read_text};

#[derive(Debug)]
pub(super) struct Schema {
    pub name: String,
    pub document: Value,
    validator: jsonschema::Validator,
}

impl Schema {
    fn read(path: &Path) -> Result<Self, FileError> {
        let document =
            serde_json::from_str(&read_text(path)?).map_err(|error| FileError::new(path, error))?;
        // It is built with no means of fetching, so a `$ref` can reach nothing outside the file.
        let validator = jsonschema::validator_for(&document);
        let validator = validator.map_err(|error| {
            FileError::new(path, format!("it is not a usable JSON Schema: {error}"))
        })?;
        Ok(Self {
            name: path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            document,
            validator,
        })
    }

    pub fn accepts(&self, reply: &str) -> bool {
        serde_json::from_str(reply).is_ok_and(|value| self.validator.is_valid(&value))
    }
}

#[derive(Debug)]
pub(crate) struct Schemas {
    /// At least one.
    all: Vec<Schema>,
    pub(super) share: f64,
}

impl Schemas {
    /// From a file, or from each usable `.json` file in a folder.
    pub fn read(path: &Path, share: f64) -> Result<Self, FileError> {
        let mut files = vec![path.to_owned()];
        if path.is_dir() {
            let entries = std::fs::read_dir(path).map_err(|error| FileError::new(path, error))?;
            let is_schema = |file: &PathBuf| {
                let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
                name.ends_with(".json") && !name.starts_with('.')
            };
            files = entries.flatten().map(|entry| entry.path()).filter(is_schema).collect();
            files.sort();
        }
        let mut all = Vec::new();
        let mut unusable = Vec::new();
        for schema in files.iter().map(|file| Schema::read(file)) {
            schema.map_or_else(|error| unusable.push(error), |schema| all.push(schema));
        }
        if all.is_empty() {
            return Err(unusable
                .into_iter()
                .next()
                .unwrap_or_else(|| FileError::new(path, "it holds no .json file")));
        }
        unusable.iter().for_each(|error| tracing::warn!("left out: {error}"));
        Ok(Self { all, share })
    }

    /// A request's schema, and whether it carries it. Those that do are spread evenly, and take
    /// the schemas in turn.
    pub(super) fn of_request(&self, index: usize) -> (&Schema, bool) {
        let carried_before = |index: usize| (index as f64 * self.share - 1e-9).ceil() as usize;
        (
            &self.all[carried_before(index) % self.all.len()],
            carried_before(index + 1) > carried_before(index),
        )
    }
}
