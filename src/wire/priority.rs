//! What the numbers in a body's `priority` mean to an engine.
//!
//! Everywhere else in warmlane a priority is as in vLLM: the lower goes first.

use serde_json::Value;

/// The default is vLLM's.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct PriorityScale {
    higher_first: bool,
    /// Our priority for a request that gives none.
    unstated: i32,
}

impl PriorityScale {
    /// SGLang's, as `--enable-priority-scheduling` alone makes it.
    pub const SGLANG: Self = Self { higher_first: true, unstated: i32::MAX };

    /// Reads SGLang's `/server_info`. `None` if the server doesn't schedule by priority.
    pub fn of_server_info(page: &[u8]) -> Option<Self> {
        let page: Value = serde_json::from_slice(page).ok()?;
        let higher_first = page["schedule_low_priority_values_first"] != true;
        let scale = Self { higher_first, ..Self::SGLANG };
        let default = page["default_priority_value"].as_f64().map(|number| number as i32);
        (page["enable_priority_scheduling"] == true)
            .then(|| Self { unstated: scale.read(default), ..scale })
    }

    /// The scale for requests that may go to either of two engines: vLLM's, where they differ.
    pub fn shared_with(self, other: Self) -> Self {
        Self {
            higher_first: self.higher_first && other.higher_first,
            unstated: if self.unstated == other.unstated { self.unstated } else { 0 },
        }
    }

    /// Our priority for a body's.
    pub fn read(self, in_body: Option<i32>) -> i32 {
        in_body.map_or(self.unstated, |number| self.write(number))
    }

    /// The number in a body for our priority.
    pub fn write(self, priority: i32) -> i32 {
        if self.higher_first { priority.saturating_neg() } else { priority }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_bodys_priority_is_read_as_the_server_would_schedule_it() {
        for (is_on, low_first, default, expected) in [
            (false, false, None, None),
            (true, false, None, Some([-5, i32::MAX, i32::MAX])),
            (true, false, Some(3), Some([-5, i32::MAX, -3])),
            (true, true, None, Some([5, i32::MIN, i32::MAX])),
            (true, true, Some(3), Some([5, i32::MIN, 3])),
        ] {
            let page = json!({
                "enable_priority_scheduling": is_on,
                "schedule_low_priority_values_first": low_first,
                "default_priority_value": default,
            });
            let scale = PriorityScale::of_server_info(page.to_string().as_bytes());
            let read = scale.map(|scale| [Some(5), Some(i32::MIN), None].map(|it| scale.read(it)));
            assert_eq!(read, expected, "{page}");
        }
    }
}
