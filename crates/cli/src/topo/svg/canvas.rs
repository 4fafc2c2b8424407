//! The few shapes that the drawings are made of.

use ferrule_topo::xml::escape;

pub(crate) type Point = (f64, f64);

/// A cubic Bézier curve.
#[derive(Clone, Copy)]
pub(crate) struct Curve(pub(crate) [Point; 4]);

impl Curve {
    pub(crate) fn straight(from: Point, to: Point) -> Self {
        let at = |part: f64| (from.0 + (to.0 - from.0) * part, from.1 + (to.1 - from.1) * part);
        Self([from, at(1.0 / 3.0), at(2.0 / 3.0), to])
    }

    /// Leaves and returns vertically, reaching three quarters of `depth` below its ends.
    pub(crate) fn arc(from: Point, to: Point, depth: f64) -> Self {
        Self([from, (from.0, from.1 + depth), (to.0, to.1 + depth), to])
    }

    pub(crate) fn reversed(mut self) -> Self {
        self.0.reverse();
        self
    }

    pub(crate) fn at(&self, t: f64) -> Point {
        let u = 1.0 - t;
        let weights = [u * u * u, 3.0 * u * u * t, 3.0 * u * t * t, t * t * t];
        let terms = self.0.iter().zip(weights);
        terms.fold((0.0, 0.0), |sum, (point, weight)| {
            (sum.0 + point.0 * weight, sum.1 + point.1 * weight)
        })
    }

    /// The unit vector along the curve.
    fn heading(&self, t: f64) -> Point {
        let (before, after) = (self.at(t - 0.01), self.at(t + 0.01));
        let (x, y) = (after.0 - before.0, after.1 - before.1);
        let length = x.hypot(y).max(1e-9);
        (x / length, y / length)
    }

    /// The same curve moved to its own right, so that the two directions of a link stay apart.
    pub(crate) fn beside(&self, distance: f64) -> Self {
        Self(std::array::from_fn(|index| {
            let (point, heading) = (self.0[index], self.heading(index as f64 / 3.0));
            (point.0 - heading.1 * distance, point.1 + heading.0 * distance)
        }))
    }
}

#[derive(Default)]
pub(crate) struct Canvas(String);

impl Canvas {
    pub(crate) fn line(&mut self, curve: Curve, colour: &str, width: f64, dashed: bool) {
        let [a, b, c, d] = curve.0.map(|(x, y)| format!("{x:.1} {y:.1}"));
        let dashes = if dashed { " stroke-dasharray=\"5 4\"" } else { "" };
        self.0 += &format!(
            "<path d=\"M{a}C{b} {c} {d}\" fill=\"none\" stroke=\"{colour}\" \
             stroke-width=\"{width:.1}\"{dashes}/>\n"
        );
    }

    /// An arrowhead whose tip is on the curve at `t`.
    pub(crate) fn arrowhead(&mut self, curve: Curve, t: f64, colour: &str) {
        let ((x, y), (dx, dy)) = (curve.at(t), curve.heading(t));
        let corner =
            |side: f64| format!("{:.1},{:.1}", x - 9.0 * dx - side * dy, y - 9.0 * dy + side * dx);
        let (left, right) = (corner(-4.0), corner(4.0));
        self.0 +=
            &format!("<polygon points=\"{x:.1},{y:.1} {left} {right}\" fill=\"{colour}\"/>\n");
    }

    /// A rounded box around `centre`.
    pub(crate) fn frame(
        &mut self,
        centre: Point,
        size: Point,
        radius: f64,
        (fill, edge): (&str, &str),
    ) {
        let (x, y) = (centre.0 - size.0 / 2.0, centre.1 - size.1 / 2.0);
        self.0 += &format!(
            "<rect x=\"{x:.1}\" y=\"{y:.1}\" width=\"{:.1}\" height=\"{:.1}\" rx=\"{radius}\" \
             fill=\"{fill}\" stroke=\"{edge}\"/>\n",
            size.0, size.1
        );
    }

    /// Text with its middle at `centre`.
    pub(crate) fn label(&mut self, centre: Point, size: f64, colour: &str, text: &str) {
        self.text(centre, size, colour, " text-anchor=\"middle\"", text);
    }

    /// A label on a patch that hides the lines under it.
    pub(crate) fn tag(&mut self, centre: Point, colour: &str, text: &str) {
        let width = 6.0 * text.chars().count() as f64 + 4.0;
        self.frame(centre, (width, 12.0), 3.0, ("white", "none"));
        self.label(centre, 10.0, colour, text);
    }

    /// Text that starts at `start`.
    pub(crate) fn caption(&mut self, start: Point, size: f64, colour: &str, text: &str) {
        self.text(start, size, colour, "", text);
    }

    fn text(&mut self, (x, y): Point, size: f64, colour: &str, anchor: &str, text: &str) {
        let (y, text) = (y + 0.35 * size, escape(text));
        self.0 += &format!(
            "<text x=\"{x:.1}\" y=\"{y:.1}\" font-size=\"{size}\" fill=\"{colour}\"{anchor}>{text}</text>\n"
        );
    }

    pub(crate) fn finish(self, title: &str, (width, height): Point) -> String {
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width:.0}\" height=\"{height:.0}\" \
             viewBox=\"0 0 {width:.0} {height:.0}\" \
             font-family=\"Helvetica, Arial, 'DejaVu Sans', sans-serif\">\n<title>{}</title>\n\
             <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{}</svg>\n",
            escape(title),
            self.0
        )
    }
}
