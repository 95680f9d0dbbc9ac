//! Charts as SVG and PNG. It knows nothing of what they show.

mod axis;
mod draw;
mod pen;

use std::io::{self, Write};
use std::path::Path;

pub(crate) use axis::Scale;
pub(crate) use pen::Pen;
use plotters::prelude::*;
use resvg::{tiny_skia, usvg};

use self::draw::{Area, Drawn, font};
use super::table::printable;
use crate::run::{FileError, write_file};

const PANEL_SIZE: (u32, u32) = (380, 280);
const HISTOGRAM_BINS: usize = 25;
const TITLE_HEIGHT: u32 = 40;
const LEGEND_ROW_HEIGHT: u32 = 22;
/// Pixels of the PNG to one of the SVG, which is enough for print.
const PNG_SCALE: f32 = 2.0;

#[derive(Debug, Clone)]
pub(crate) struct Bar {
    pub value: f64,
    pub interval: Option<(f64, f64)>,
    pub dots: Vec<f64>,
}

impl Bar {
    pub fn new(value: f64) -> Self {
        Self { value, interval: None, dots: Vec::new() }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct BarGroup {
    pub label: String,
    /// The nth is drawn with the nth series' pen.
    pub bars: Vec<Option<Bar>>,
    pub limit: Option<f64>,
}

#[derive(Debug, Clone)]
pub(crate) struct Line {
    pub pen: Pen,
    pub points: Vec<(f64, f64)>,
    /// Each an x, with a low and a high y.
    pub intervals: Vec<(f64, f64, f64)>,
}

impl Line {
    pub fn new(pen: Pen, points: Vec<(f64, f64)>) -> Self {
        Self { pen, points, intervals: Vec::new() }
    }
}

#[derive(Debug, Clone)]
pub(crate) enum Chart {
    Bars(Vec<BarGroup>),
    /// With the scale of x.
    Lines(Scale, Vec<Line>),
    /// Each bin's start, end and count.
    Histogram(Vec<(f64, f64, f64)>),
    /// Cells that cover `extent`, shaded by their value.
    Shades {
        pen: Pen,
        rows: Vec<Vec<Option<f64>>>,
        darkest: f64,
        extent: (f64, f64),
        x_end: f64,
    },
}

impl Chart {
    /// `sorted` is in ascending order.
    pub fn histogram(sorted: &[f64]) -> Self {
        let (Some(&least), Some(&most)) = (sorted.first(), sorted.last()) else {
            return Self::Histogram(Vec::new());
        };
        // Equal values get a narrow bar around them, not one that fills the panel.
        let margin = if most > least { 0.0 } else { least.abs().max(1.0) * 0.1 };
        let (start, width) =
            (least - margin, (most - least + 2.0 * margin) / HISTOGRAM_BINS as f64);
        let edge = |bin: usize| start + width * bin as f64;
        let mut bins: Vec<_> =
            (0..HISTOGRAM_BINS).map(|bin| (edge(bin), edge(bin + 1), 0.0)).collect();
        for value in sorted {
            bins[(((value - start) / width) as usize).min(HISTOGRAM_BINS - 1)].2 += 1.0;
        }
        Self::Histogram(bins)
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Panel {
    pub title: String,
    pub x_label: String,
    pub y_label: String,
    pub chart: Chart,
}

impl Panel {
    pub fn is_empty(&self) -> bool {
        match &self.chart {
            Chart::Bars(groups) => groups.iter().flat_map(|group| &group.bars).all(Option::is_none),
            Chart::Lines(_, lines) => lines.iter().all(|line| line.points.is_empty()),
            Chart::Histogram(bins) => bins.is_empty(),
            Chart::Shades { rows, .. } => rows.is_empty(),
        }
    }

    pub fn svg(&self) -> io::Result<String> {
        svg(PANEL_SIZE, |area| draw::panel(area, self))
    }
}

fn svg(size: (u32, u32), draw: impl FnOnce(&Area<'_>) -> Drawn) -> io::Result<String> {
    let mut text = String::new();
    let area = SVGBackend::with_string(&mut text, size).into_drawing_area();
    area.fill(&WHITE)
        .and_then(|()| draw(&area))
        .and_then(|()| area.present())
        .map_err(io::Error::other)?;
    drop(area);
    Ok(text)
}

/// Panels in a grid, under a title and a legend.
#[derive(Debug, Clone)]
pub(crate) struct Figure {
    pub title: String,
    pub legend: Vec<(Pen, String)>,
    pub panels: Vec<Panel>,
}

impl Figure {
    pub fn svg(&self) -> io::Result<String> {
        let columns = if matches!(self.panels.len(), 1 | 2 | 4) { 2 } else { 3 };
        let rows = self.panels.len().div_ceil(columns).max(1);
        let width = PANEL_SIZE.0 * columns as u32;
        let places = self.legend_places(width);
        let head = places.last().map_or(TITLE_HEIGHT, |&(_, y)| y as u32 + LEGEND_ROW_HEIGHT);
        svg((width, head + PANEL_SIZE.1 * rows as u32), |area| {
            // About 0.55 of the font's size is a character's width.
            let size =
                (f64::from(width - 32) / 0.55 / self.title.chars().count() as f64).clamp(9.0, 16.0);
            area.draw_text(&printable(&self.title), &font(size), (16, 12))?;
            for ((pen, name), (x, y)) in self.legend.iter().zip(places) {
                draw::swatch(area, *pen, (x, y + 6))?;
                area.draw_text(&printable(name), &font(13.0), (x + 24, y))?;
            }
            let cells = area.split_vertically(head).1.split_evenly((rows, columns));
            cells.iter().zip(&self.panels).try_for_each(|(cell, panel)| draw::panel(cell, panel))
        })
    }

    fn legend_places(&self, width: u32) -> Vec<(i32, i32)> {
        let (mut x, mut y) = (16, TITLE_HEIGHT);
        let place = |(_, name): &(Pen, String)| {
            let length = 44 + 7 * name.chars().count() as u32;
            if x > 16 && x + length > width {
                (x, y) = (16, y + LEGEND_ROW_HEIGHT);
            }
            x += length;
            ((x - length) as i32, y as i32)
        };
        self.legend.iter().map(place).collect()
    }

    /// Writes `NAME.svg` and `NAME.png`.
    pub fn save(&self, folder: &Path, name: &str) -> Result<(), FileError> {
        let path = |extension| folder.join(format!("{name}.{extension}"));
        let text = self.svg().map_err(|error| FileError::new(&path("svg"), error))?;
        write_file(&path("svg"), |out| out.write_all(text.as_bytes()))?;
        write_file(&path("png"), |out| out.write_all(&png(&text)?))
    }
}

/// The font is built in, so that a machine with none draws the same picture.
fn png(svg: &str) -> io::Result<Vec<u8>> {
    let fonts = usvg::FontdbResolver::new(|| {
        let mut fonts = usvg::fontdb::Database::new();
        fonts.load_font_data(dejavu::sans::regular().to_vec());
        fonts.set_sans_serif_family("DejaVu Sans");
        fonts
    });
    let resolvers = usvg::Resolvers { font: &fonts, ..usvg::Resolvers::default() };
    let tree = usvg::Tree::from_str(svg, &usvg::Options::default(), &resolvers)
        .map_err(io::Error::other)?;
    let size = tree.size().to_int_size().scale_by(PNG_SCALE);
    let pixmap = size.and_then(|size| tiny_skia::Pixmap::new(size.width(), size.height()));
    let mut pixmap = pixmap.ok_or_else(|| io::Error::other("the figure is too large"))?;
    resvg::render(
        &tree,
        tiny_skia::Transform::from_scale(PNG_SCALE, PNG_SCALE),
        &mut pixmap.as_mut(),
    );
    // tiny-skia's own encoder takes longer than simulating a large trace. The ground is opaque, so
    // its premultiplied pixels are plain ones.
    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, pixmap.width(), pixmap.height());
    encoder.set_color(png::ColorType::Rgba);
    encoder.set_compression(png::Compression::Fast);
    encoder.set_filter(png::Filter::Up);
    encoder.write_header()?.write_image_data(pixmap.data())?;
    Ok(file)
}
