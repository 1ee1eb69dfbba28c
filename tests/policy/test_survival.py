from vguard.policy.survival import SurvivalJudge


def test_only_work_well_after_an_alarm_counts():
    judge = SurvivalJudge()
    assert [judge.outlived(10 + second, 3, worked_after=9 + second) for second in range(9)] == [*[None] * 7, 3, None]


def test_an_engine_that_stopped_working_outlives_nothing():
    judge = SurvivalJudge()
    assert {judge.outlived(now, now, worked_after=0) for now in range(2000)} == {None}


def test_an_alarm_each_second_does_not_prevent_the_proof():
    judge = SurvivalJudge()
    assert [judge.outlived(now, alarms=now, worked_after=now) for now in range(100)][-1] == 93
