//! Paints shapes and text into pixels, and encodes them as PNG.

use std::io;

use plotters_backend::text_anchor::{HPos, Pos, VPos};
use plotters_backend::{BackendColor, BackendCoord, FontTransform};
use tiny_skia::{FillRule, Paint, Path, PathBuilder, Pixmap, Rect, Stroke, Transform};
use ttf_parser::{Face, OutlineBuilder};

/// Pixels of the PNG per unit of the SVG, which is enough for print.
const SCALE: u32 = 2;
/// How far a text's baseline is below its anchor, in font sizes, as plotters' SVG has it.
const BELOW_TOP: f32 = 0.76;
const BELOW_MIDDLE: f32 = 0.27;

pub(super) struct Raster {
    pixels: Pixmap,
    /// Built in, so that a machine with no fonts draws the same picture.
    font: Face<'static>,
}

impl Raster {
    pub fn new((width, height): (u32, u32)) -> io::Result<Self> {
        let pixels = Pixmap::new(width * SCALE, height * SCALE);
        Ok(Self {
            pixels: pixels.ok_or_else(|| io::Error::other("the figure is too large"))?,
            font: Face::parse(dejavu::sans::regular(), 0).map_err(io::Error::other)?,
        })
    }

    /// A shape with no `stroke_width` is filled.
    pub fn shape(&mut self, path: Option<Path>, color: BackendColor, stroke_width: Option<u32>) {
        self.paint(path, color, stroke_width, Transform::identity());
    }

    /// Its edges are on whole pixels, so it needs no anti-aliasing, which is slow.
    pub fn fill_rect(&mut self, rect: Rect, color: BackendColor) {
        let paint = Paint { anti_alias: false, ..paint_of(color) };
        if let Some(rect) = rect.transform(Transform::from_scale(SCALE as f32, SCALE as f32)) {
            self.pixels.fill_rect(rect, &paint, Transform::identity(), None);
        }
    }

    pub fn text(
        &mut self,
        text: &str,
        (x, y): BackendCoord,
        (size, color): (f32, BackendColor),
        (anchor, turn): (Pos, FontTransform),
    ) {
        let mut outline = Outline { path: PathBuilder::new(), advance: 0.0 };
        for glyph in text.chars().map(|c| self.font.glyph_index(c).unwrap_or_default()) {
            self.font.outline_glyph(glyph, &mut outline);
            outline.advance += f32::from(self.font.glyph_hor_advance(glyph).unwrap_or(0));
        }
        let scale = size / f32::from(self.font.units_per_em());
        let left = match anchor.h_pos {
            HPos::Left => 0.0,
            HPos::Center => -0.5,
            HPos::Right => -1.0,
        };
        let baseline = match anchor.v_pos {
            VPos::Top => BELOW_TOP,
            VPos::Center => BELOW_MIDDLE,
            VPos::Bottom => -BELOW_MIDDLE,
        };
        let (cos, sin) = turn.transform(1, 0);
        let [cos, sin, x, y] = [cos, sin, x, y].map(|whole| whole as f32);
        let placed = Transform::from_row(cos, sin, -sin, cos, x, y)
            .pre_translate(left * outline.advance * scale, baseline * size)
            .pre_scale(scale, -scale);
        self.paint(outline.path.finish(), color, None, placed);
    }

    fn paint(
        &mut self,
        path: Option<Path>,
        color: BackendColor,
        width: Option<u32>,
        at: Transform,
    ) {
        let Some(path) = path else { return };
        let paint = paint_of(color);
        let at = at.post_scale(SCALE as f32, SCALE as f32);
        match width {
            Some(width) => {
                let stroke = Stroke { width: width as f32, ..Stroke::default() };
                self.pixels.stroke_path(&path, &paint, &stroke, at, None);
            }
            None => self.pixels.fill_path(&path, &paint, FillRule::Winding, at, None),
        }
    }

    /// The background is opaque, so the premultiplied pixels are plain ones.
    pub fn write_png(&self, out: impl io::Write) -> io::Result<()> {
        let mut encoder = png::Encoder::new(out, self.pixels.width(), self.pixels.height());
        encoder.set_color(png::ColorType::Rgba);
        encoder.set_compression(png::Compression::Fast);
        encoder.set_filter(png::Filter::Up);
        let mut writer = encoder.write_header()?;
        writer.write_image_data(self.pixels.data())?;
        Ok(writer.finish()?)
    }
}

fn paint_of(BackendColor { rgb: (red, green, blue), alpha }: BackendColor) -> Paint<'static> {
    let mut paint = Paint::default();
    paint.set_color_rgba8(red, green, blue, (alpha * 255.0).round() as u8);
    paint
}

/// Glyphs side by side, in the font's units.
struct Outline {
    path: PathBuilder,
    advance: f32,
}

impl OutlineBuilder for Outline {
    fn move_to(&mut self, x: f32, y: f32) {
        self.path.move_to(self.advance + x, y);
    }

    fn line_to(&mut self, x: f32, y: f32) {
        self.path.line_to(self.advance + x, y);
    }

    fn quad_to(&mut self, x1: f32, y1: f32, x: f32, y: f32) {
        self.path.quad_to(self.advance + x1, y1, self.advance + x, y);
    }

    fn curve_to(&mut self, x1: f32, y1: f32, x2: f32, y2: f32, x: f32, y: f32) {
        self.path.cubic_to(self.advance + x1, y1, self.advance + x2, y2, self.advance + x, y);
    }

    fn close(&mut self) {
        self.path.close();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_inked_on_the_side_that_its_anchor_and_turn_give() {
        let inked_quarters = |anchor, turn| {
            let mut raster = Raster::new((40, 40)).unwrap();
            let black = BackendColor { alpha: 1.0, rgb: (0, 0, 0) };
            raster.text("H", (20, 20), (12.0, black), (anchor, turn));
            let inked = (0..).zip(raster.pixels.pixels()).filter(|(_, pixel)| pixel.alpha() > 0);
            let quarters = inked.map(|(index, _)| (index % 80 / 40, index / 80 / 40));
            Vec::from_iter(std::collections::BTreeSet::from_iter(quarters))
        };
        let [left, right] = [HPos::Left, HPos::Right].map(|side| Pos::new(side, VPos::Top));
        assert_eq!(inked_quarters(left, FontTransform::None), [(1, 1)]);
        assert_eq!(inked_quarters(right, FontTransform::None), [(0, 1)]);
        assert_eq!(inked_quarters(left, FontTransform::Rotate270), [(1, 0)]);
    }
}
