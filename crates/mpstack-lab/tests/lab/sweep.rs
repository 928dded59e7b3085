//! The sweep's cases can be run again alone.

use crate::{Folder, assert_near};

#[test]
fn each_mechanism_of_auto_changes_the_times_of_some_group() {
    let sweep = "sweep --sets 6 --count 6 --ablate --group steady,changing,pages";
    let sweep = Folder::new().json(sweep);
    let groups = sweep["groups"].as_array().unwrap();
    let means = |variant: usize| -> Vec<_> {
        let mean = |group: &serde_json::Value| group["results"][variant]["mean_ms"].as_f64();
        groups.iter().map(|group| mean(group).unwrap()).collect()
    };
    assert_eq!(groups.len(), 3);
    let variants = groups[0]["results"].as_array().unwrap();
    assert_eq!(variants.len(), 6);
    for (variant, result) in variants.iter().enumerate().skip(1) {
        assert_ne!(means(variant), means(0), "{}", result["scheduler"]);
    }
}

#[test]
fn a_worst_case_gives_the_same_figures_as_a_scenario_file() {
    let folder = Folder::new();
    folder.write("a.down", "1\n3\n");
    folder.write("a.up", "5\n");
    folder.write("b.trace", "2\n");
    let flags = "--sets 4 --count 3 --seed 5 --traces . --scheduler roundrobin";
    let sweep = folder.json(&format!("sweep {flags}"));

    for (group, cases) in [(0, 4), (1, 2)] {
        let group = &sweep["groups"][group];
        assert_eq!(group["cases"], cases);
        let figure = |value: &serde_json::Value| value.as_f64().unwrap();
        let (score, best) = (&group["results"][0], &group["best_single_path"]);
        let ratio = figure(&score["mean_ms"]) / figure(&best["mean_ms"]);
        assert_near(&score["mean_ratio"]["value"], ratio, 0.002);
        let [low, high] = [0, 1].map(|end| figure(&score["mean_ratio"]["interval"][end]));
        assert!(low < ratio && ratio < high, "{score}");

        let worst = &group["results"][0]["worst"][0];
        let name = worst["case"].as_str().unwrap();
        folder.write(
            "case.toml",
            folder.run(&format!("sweep {flags} --show {name}")).unwrap(),
        );

        let alone = folder.json("sim case.toml --scheduler roundrobin --tcp");
        let means = alone["results"].as_array().unwrap().iter();
        let means: Vec<_> = means
            .map(|result| result["mean_ms"].as_f64().unwrap())
            .collect();
        let best_path = means[1..].iter().copied().fold(f64::MAX, f64::min);
        assert_eq!(worst["mean_ms"], means[0]);
        assert_near(&worst["ratio"], means[0] / best_path, 0.002);
    }
}
