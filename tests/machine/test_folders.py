from nbdist.machine.folders import config_folder, log_folder


def test_nbdist_home_holds_both_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("NBDIST_HOME", str(tmp_path / "home"))

    assert sorted([config_folder(), log_folder()]) == sorted((tmp_path / "home").iterdir())
