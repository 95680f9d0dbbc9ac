//! Colours that people with any common colour blindness can tell apart.

use plotters::style::RGBColor;

/// Okabe and Ito's, then some of Paul Tol's for long lists.
const SERIES: [u32; 16] = [
    0x0072b2, 0xe69f00, 0x009e73, 0xcc79a7, 0x56b4e9, 0xd55e00, 0xe6d83a, 0x555555, 0x332288,
    0x882255, 0x999933, 0x44aa99, 0xbbbbbb, 0x663300, 0xffaabb, 0x225522,
];

/// Colours alone tell this many thin lines apart. The next so many are dashed, and the rest dotted.
const SOLID_SERIES: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pen {
    Series(usize),
    /// A floor, a ceiling or a target: black and dashed.
    Limit,
}

impl Pen {
    fn hex(self) -> u32 {
        match self {
            Self::Series(index) => SERIES[index % SERIES.len()],
            Self::Limit => 0,
        }
    }

    /// The gaps in its key: none for a solid line, one for a dashed and two for a dotted one.
    pub fn gaps(self) -> usize {
        match self {
            Self::Series(index) => (index / SOLID_SERIES).min(2),
            Self::Limit => 0,
        }
    }

    pub(super) fn colour(self) -> RGBColor {
        let [_, red, green, blue] = self.hex().to_be_bytes();
        RGBColor(red, green, blue)
    }

    pub fn css(self) -> String {
        format!("#{:06x}", self.hex())
    }
}
