//! A backend for plotters that draws the SVG and, if asked, the same picture in pixels.

use std::io;

use plotters::backend::SVGBackend;
use plotters_backend::{
    BackendColor, BackendCoord, BackendStyle, BackendTextStyle, DrawingBackend, DrawingErrorKind,
};
use tiny_skia::{PathBuilder, Rect};

use super::raster::Raster;

/// Plotters writes an SVG font size that is this much smaller than the one it is given.
pub(super) const FONT_CORRECTION: f64 = 1.24;

type Drawn = Result<(), DrawingErrorKind<io::Error>>;

pub(super) struct Canvas<'a> {
    pub svg: SVGBackend<'a>,
    pub raster: Option<&'a mut Raster>,
}

impl Canvas<'_> {
    fn paint(
        &mut self,
        style: &impl BackendStyle,
        fill: bool,
        shape: impl FnOnce(&mut PathBuilder),
    ) {
        if let Some(raster) = &mut self.raster {
            let mut path = PathBuilder::new();
            shape(&mut path);
            raster.shape(path.finish(), style.color(), (!fill).then(|| style.stroke_width()));
        }
    }
}

fn trace(path: &mut PathBuilder, points: &[BackendCoord]) {
    for &(x, y) in points {
        let step = if path.is_empty() { PathBuilder::move_to } else { PathBuilder::line_to };
        step(path, x as f32, y as f32);
    }
}

impl DrawingBackend for Canvas<'_> {
    type ErrorType = io::Error;

    fn get_size(&self) -> (u32, u32) {
        self.svg.get_size()
    }

    fn ensure_prepared(&mut self) -> Drawn {
        self.svg.ensure_prepared()
    }

    fn present(&mut self) -> Drawn {
        self.svg.present()
    }

    fn draw_pixel(&mut self, (x, y): BackendCoord, color: BackendColor) -> Drawn {
        self.draw_rect((x, y), (x + 1, y + 1), &color, true)
    }

    fn draw_line<S: BackendStyle>(
        &mut self,
        from: BackendCoord,
        to: BackendCoord,
        style: &S,
    ) -> Drawn {
        self.paint(style, false, |path| trace(path, &[from, to]));
        self.svg.draw_line(from, to, style)
    }

    fn draw_rect<S: BackendStyle>(
        &mut self,
        top_left: BackendCoord,
        bottom_right: BackendCoord,
        style: &S,
        fill: bool,
    ) -> Drawn {
        let [left, top, right, bottom] =
            [top_left.0, top_left.1, bottom_right.0, bottom_right.1].map(|edge| edge as f32);
        match (Rect::from_ltrb(left, top, right, bottom), &mut self.raster) {
            (Some(rect), Some(raster)) if fill => raster.fill_rect(rect, style.color()),
            (Some(rect), _) => self.paint(style, fill, |path| path.push_rect(rect)),
            (None, _) => {}
        }
        self.svg.draw_rect(top_left, bottom_right, style, fill)
    }

    fn draw_path<S: BackendStyle, I: IntoIterator<Item = BackendCoord>>(
        &mut self,
        points: I,
        style: &S,
    ) -> Drawn {
        let points = Vec::from_iter(points);
        self.paint(style, false, |path| trace(path, &points));
        self.svg.draw_path(points, style)
    }

    fn draw_circle<S: BackendStyle>(
        &mut self,
        (x, y): BackendCoord,
        radius: u32,
        style: &S,
        fill: bool,
    ) -> Drawn {
        self.paint(style, fill, |path| path.push_circle(x as f32, y as f32, radius as f32));
        self.svg.draw_circle((x, y), radius, style, fill)
    }

    fn draw_text<S: BackendTextStyle>(&mut self, text: &str, style: &S, at: BackendCoord) -> Drawn {
        if let Some(raster) = &mut self.raster {
            let size = (style.size() / FONT_CORRECTION) as f32;
            raster.text(text, at, (size, style.color()), (style.anchor(), style.transform()));
        }
        self.svg.draw_text(text, style, at)
    }
}
