//! Charts as SVG and PNG. It knows nothing of what they show.

mod axis;
mod canvas;
mod chart;
mod draw;
mod pen;
mod raster;

use std::io::{self, Write};
use std::path::Path;

pub(crate) use axis::Scale;
pub(crate) use chart::{Bar, BarGroup, Chart, Line, Mark, Panel};
pub(crate) use pen::Pen;
use plotters::prelude::*;

use self::canvas::Canvas;
use self::draw::{Area, Drawn, font};
use self::raster::Raster;
use super::table::printable;
use crate::run::{FileError, write_file};

const PANEL_SIZE: (u32, u32) = (380, 280);
const TITLE_HEIGHT: u32 = 40;
const LEGEND_ROW_HEIGHT: u32 = 22;

impl Panel {
    pub fn svg(&self) -> io::Result<String> {
        svg(PANEL_SIZE, None, |area| draw::panel(area, self))
    }
}

/// Draws on `raster` too.
fn svg(
    size: (u32, u32),
    raster: Option<&mut Raster>,
    draw: impl FnOnce(&Area<'_>) -> Drawn,
) -> io::Result<String> {
    let mut text = String::new();
    let area = Canvas { svg: SVGBackend::with_string(&mut text, size), raster }.into_drawing_area();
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
    fn draw(&self) -> io::Result<(String, Raster)> {
        let columns = if matches!(self.panels.len(), 1 | 2 | 4) { 2 } else { 3 };
        let rows = self.panels.len().div_ceil(columns).max(1);
        let width = PANEL_SIZE.0 * columns as u32;
        let places = self.legend_places(width);
        let head = places.last().map_or(TITLE_HEIGHT, |&(_, y)| y as u32 + LEGEND_ROW_HEIGHT);
        let size = (width, head + PANEL_SIZE.1 * rows as u32);
        let mut raster = Raster::new(size)?;
        let text = svg(size, Some(&mut raster), |area| {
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
        })?;
        Ok((text, raster))
    }

    fn legend_places(&self, width: u32) -> Vec<(i32, i32)> {
        let mut x = 16;
        let mut y = TITLE_HEIGHT;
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
        let (text, raster) = self.draw().map_err(|error| FileError::new(&path("svg"), error))?;
        write_file(&path("svg"), |out| out.write_all(text.as_bytes()))?;
        write_file(&path("png"), |out| raster.write_png(out))
    }
}
