//! The profiles that are built into the binary.

use super::Profile;

macro_rules! presets {
    ($($name:literal,)*) => {
        &[$(($name, include_str!(concat!("../../../profiles/", $name, ".toml")))),*]
    };
}

const PRESETS: &[(&str, &str)] = presets![
    "h20",
    "qwen3-32b-2xh100",
    "qwen3-32b-4xh100",
    "qwen3-32b-8xh100",
    "gpt-oss-120b-2xh200",
    "gpt-oss-120b-1xb200",
    "minimax-m2.5-4xh200",
    "minimax-m2.5-2xb200",
    "kimi-k2.5-8xh200",
    "deepseek-r1-8xh200",
    "deepseek-r1-8xb200",
    "qwen3.5-397b-8xh200",
    "glm-5-8xb200",
];

impl Profile {
    pub const DEFAULT_NAME: &str = "h20";

    pub fn preset(name: &str) -> Option<Self> {
        let (_, text) = PRESETS.iter().find(|(known, _)| *known == name)?;
        Self::from_toml(text).ok()
    }

    pub fn preset_names() -> impl Iterator<Item = &'static str> {
        PRESETS.iter().map(|(name, _)| *name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_h20_profile_gives_the_studys_single_worker_timings() {
        let h20 = Profile::preset("h20").unwrap();
        for (tokens, cached, millis, tolerance) in [
            (1024, 0, 78.0, 0.08),
            (2048, 0, 143.0, 0.08),
            (8192, 0, 583.0, 0.08),
            (16_384, 0, 1540.0, 0.08),
            (32_768, 0, 4520.0, 0.08),
            (65_536, 0, 15_615.0, 0.08),
            (131_072, 0, 56_991.0, 0.08),
            (1024, 1024, 42.0, 0.12),
            (65_536, 65_536, 111.0, 0.12),
        ] {
            let error = h20.alone(tokens, cached, 1).ttft * 1000.0 / millis - 1.0;
            assert!(error.abs() < tolerance, "{tokens} tokens, {cached} cached: {error}");
        }
    }

    #[test]
    fn the_h100_profile_gives_the_timings_that_were_published_for_an_idle_worker() {
        let h100 = Profile::preset("qwen3-32b-2xh100").unwrap();
        for (tokens, ttft, step) in
            [(8192, 0.5, 0.014), (65_536, 7.5, 0.017), (129_024, 22.0, 0.019)]
        {
            let alone = h100.alone(tokens, 0, 2);
            assert!((alone.ttft / ttft - 1.0).abs() < 0.08, "{tokens}: {alone:?}");
            assert!(((alone.e2e - alone.ttft) / step - 1.0).abs() < 0.05, "{tokens}: {alone:?}");
        }
    }

    #[test]
    fn every_built_in_profile_loads() {
        for (name, text) in PRESETS {
            assert!(Profile::from_toml(text).is_ok(), "{name}");
        }
    }
}
