//! Line plots as SVG, for the reports of `sim` and `reproduce`.

use anyhow::Result;
use plotters::prelude::*;

const SIZE: (u32, u32) = (560, 340);
const FONT: &str = "sans-serif";
const LEGEND_ROW: i32 = 17;

/// Okabe and Ito's colours, which stay apart for colour-blind readers, then darker ones.
const COLOURS: [RGBColor; 12] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
    RGBColor(153, 153, 51),
    RGBColor(51, 34, 136),
    RGBColor(136, 34, 85),
    RGBColor(17, 119, 51),
    RGBColor(136, 136, 136),
];

/// A plot whose axes start at zero.
#[derive(Clone, Debug, Default)]
pub struct Chart {
    /// Above the plot.
    pub title: String,
    /// Under the horizontal axis.
    pub x_label: &'static str,
    /// Beside the vertical axis.
    pub y_label: &'static str,
    /// The least that the horizontal axis reaches, so that plots can share a scale.
    pub x_max: f64,
    /// Each has a colour of its own, by position.
    pub series: Vec<Series>,
}

/// Lines of one colour.
#[derive(Clone, Debug, Default)]
pub struct Series {
    /// For the legend.
    pub name: String,
    /// Each is drawn through its points.
    pub lines: Vec<Vec<(f64, f64)>>,
}

impl Series {
    /// One line.
    pub fn line(name: impl Into<String>, points: impl IntoIterator<Item = (f64, f64)>) -> Self {
        Self {
            name: name.into(),
            lines: vec![points.into_iter().collect()],
        }
    }

    /// The cumulative distribution of samples, in at most 200 steps.
    pub fn cdf(name: impl Into<String>, mut samples: Vec<f64>) -> Self {
        samples.sort_by(f64::total_cmp);
        let (total, mut seen) = (samples.len() as f64, 0.0);
        let steps = samples
            .chunks(samples.len().div_ceil(200).max(1))
            .flat_map(|step| {
                let (x, before) = (step[step.len() - 1], seen);
                seen += step.len() as f64;
                [(x, before / total), (x, seen / total)]
            });
        Self::line(name, steps)
    }
}

impl Chart {
    /// A complete SVG document, in which all text is escaped.
    pub fn svg(&self) -> Result<String> {
        let mut svg = String::new();
        self.draw(&SVGBackend::with_string(&mut svg, SIZE).into_drawing_area())?;
        Ok(svg)
    }

    fn draw(&self, root: &DrawingArea<SVGBackend<'_>, plotters::coord::Shift>) -> Result<()> {
        let points = || {
            self.series
                .iter()
                .flat_map(|series| series.lines.iter().flatten())
        };
        let reach = |largest: f64| if largest > 0.0 { largest * 1.03 } else { 1.0 };
        let x_max = reach(points().map(|point| point.0).fold(self.x_max, f64::max));
        let y_max = reach(points().map(|point| point.1).fold(0.0, f64::max));

        root.fill(&WHITE)?;
        let (plot, legend) = root.split_horizontally(SIZE.0 - 115);
        let mut chart = ChartBuilder::on(&plot)
            .caption(&self.title, (FONT, 17))
            .margin(8)
            .x_label_area_size(38)
            .y_label_area_size(56)
            .build_cartesian_2d(0.0..x_max, 0.0..y_max)?;
        let number = |value: &f64| crate::stats::rounded(*value).to_string();
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(RGBColor(228, 228, 228))
            .label_style((FONT, 14))
            .x_labels(8)
            .y_labels(8)
            .x_label_formatter(&number)
            .y_label_formatter(&number)
            .x_desc(self.x_label)
            .y_desc(self.y_label)
            .draw()?;

        for (index, series) in self.series.iter().enumerate() {
            let colour = COLOURS[index % COLOURS.len()];
            let style = colour.stroke_width(if series.lines.len() > 50 { 1 } else { 2 });
            chart.draw_series(
                series
                    .lines
                    .iter()
                    .map(|line| PathElement::new(&line[..], style)),
            )?;

            // Each line gets a dot at a different place, so that lines that coincide can be told
            // apart.
            if let [line] = &series.lines[..] {
                let place = line.len() * (index + 1) / (self.series.len() + 1);
                let dot = line
                    .get(place)
                    .map(|&at| Circle::new(at, 4, colour.filled()));
                chart.draw_series(dot)?;
            }

            let y = 40 + LEGEND_ROW * index as i32;
            legend.draw(&PathElement::new([(0, y), (16, y)], colour.stroke_width(3)))?;
            let name = crate::table::printable(&series.name);
            legend.draw(&Text::new(name, (21, y - 5), (FONT, 14)))?;
        }
        Ok(())
    }
}
