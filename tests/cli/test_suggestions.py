import pytest


@pytest.mark.parametrize(
    ("arguments", "advice"), [(["denoize"], "mean denoise?"), (["denoise", "--ouput=b"], "output")]
)
def test_misspelled_command_or_flag_suggests_the_closest_match(cli, arguments, advice):
    status, lines = cli(*arguments)
    assert (status, len(lines), advice in lines[0]) == (1, 1, True)
