//! Draws a run of the incident as SVG.

const WIDTH: f64 = 860.0;
const LEFT: f64 = 56.0;
const RIGHT: f64 = WIDTH - 16.0;
const TOP: f64 = 62.0;
/// The height of a chart, and of the room for its title.
const CHART: f64 = 120.0;
const TITLE: f64 = 34.0;

pub struct Line {
    pub label: &'static str,
    pub colour: &'static str,
    /// Seconds, and the value then.
    pub points: Vec<(f64, f64)>,
}

/// Charts one above the other, over the stages of the incident: each with its first second, its name
/// and whether it is trouble.
pub fn draw(heading: &str, stages: &[(f64, &str, bool)], charts: &[Vec<Line>]) -> String {
    let points = || charts.iter().flatten().flat_map(|line| &line.points);
    let end = points().map(|(second, _)| *second).fold(1.0, f64::max);
    let x = |second: f64| LEFT + (RIGHT - LEFT) * second / end;
    let bottom = TOP + charts.len() as f64 * (TITLE + CHART);
    let height = bottom + 30.0;
    let mut svg = vec![
        format!(
            "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {WIDTH} {height}' \
             font-family='sans-serif' font-size='13' fill='#333'>"
        ),
        format!("<rect width='{WIDTH}' height='{height}' fill='#fff'/>"),
        format!("<text x='{LEFT}' y='22' font-weight='bold'>{heading}</text>"),
    ];
    for (index, (from, name, is_trouble)) in stages.iter().enumerate() {
        let (left, right) = (x(*from), x(stages.get(index + 1).map_or(end, |next| next.0)));
        let (width, height) = (right - left - 1.0, bottom - 38.0);
        let fill = if *is_trouble { "#fbe9e7" } else { "#f1f6f1" };
        svg.push(format!(
            "<rect x='{left:.1}' y='38' width='{width:.1}' height='{height}' fill='{fill}'/>"
        ));
        svg.push(text((left + right) / 2.0, 54.0, "middle", name));
    }
    for (index, lines) in charts.iter().enumerate() {
        let floor = TOP + (index + 1) as f64 * (TITLE + CHART);
        let values = lines.iter().flat_map(|line| &line.points).map(|(_, value)| *value);
        let most = values.fold(1.0, f64::max);
        let y = |value: f64| floor - CHART * value / most;
        for value in [0.0, (most / 2.0).round(), most.round()] {
            svg.push(format!("<path d='M{LEFT} {:.1}H{RIGHT}' stroke='#ccc'/>", y(value)));
            svg.push(text(LEFT - 6.0, y(value) + 4.0, "end", &value.to_string()));
        }
        let mut label_at = LEFT + 4.0;
        for Line { label, colour, points } in lines {
            let points = points.iter().map(|(at, value)| format!("{:.1},{:.1}", x(*at), y(*value)));
            let points = Vec::from_iter(points).join(" ");
            svg.push(format!(
                "<polyline points='{points}' fill='none' stroke='{colour}' stroke-width='2'/>"
            ));
            let above = floor - CHART - 7.0;
            svg.push(format!("<text x='{label_at}' y='{above}' fill='{colour}'>{label}</text>"));
            label_at += 7.0 * label.len() as f64 + 16.0;
        }
    }
    for second in (0..=end as u32).step_by(10) {
        svg.push(text(x(second.into()), bottom + 18.0, "middle", &format!("{second} s")));
    }
    svg.join("\n") + "\n</svg>\n"
}

fn text(x: f64, y: f64, anchor: &str, text: &str) -> String {
    format!("<text x='{x:.1}' y='{y:.1}' text-anchor='{anchor}'>{text}</text>")
}
