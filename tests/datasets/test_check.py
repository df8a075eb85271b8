from aircraft_torch import FGVCAircraft, check_dataset


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def test_a_whole_set_has_no_errors(demo, cli):
    assert cli("check", demo) == "No errors found.\n"


def test_all_errors_are_reported_at_once(own_demo, cli):
    test = FGVCAircraft(own_demo, "test").names
    train = FGVCAircraft(own_demo, "train").names
    (own_demo / "images" / f"{test[0]}.jpg").unlink()
    cut = own_demo / "images" / f"{test[1]}.jpg"
    cut.write_bytes(cut.read_bytes()[:2000])
    edit(own_demo / "images_variant_test.txt", f"{test[2]} Swept", f"{test[2]} Swpt")
    edit(own_demo / "images_variant_test.txt", f"{test[3]} Swept", f"{test[3]} Sept")
    edit(own_demo / "images_family_test.txt", f"{test[4]} Swept quad", f"{test[4]} Prop quad")
    edit(own_demo / "images_box.txt", f"{test[5]} ", f"{test[5]} 1 1 999 50\n0 x ")
    edit(own_demo / "images_test.txt", test[6], train[0])
    errors = "\n".join(check_dataset(own_demo))
    for expected in (
        f"{test[0]}.jpg is missing",
        f"{test[1]}.jpg cannot be read",
        "line 3: unknown variant 'Swpt",
        "line 4: unknown variant 'Sept",
        "'Swept quad/short' needs one family",
        f"{test[5]}.jpg: its box ends at 999",
        "is not a box",
        f"{train[0]} is in both train and test",
        f"{test[6]} is in only one of",
    ):
        assert expected in errors
    assert "errors found" in cli("check", own_demo, fails=True)
