def test_the_status_has_the_load(guard):
    running = guard.serve(options=["--hang-timeout", 10])
    running.wait_until_serving()

    def rate():
        running.complete(max_tokens=50)
        return (running.status()["load"] or {}).get("tokens_per_second")

    running.wait_until(rate, "a rate of tokens")
    assert running.status()["warnings"] == []
