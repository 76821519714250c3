mod daemon;

fn main() {}
