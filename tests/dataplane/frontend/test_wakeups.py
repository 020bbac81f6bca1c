import asyncio

from kvplane.dataplane.frontend.wakeups import IN_A_TURN, Wakeups


def test_a_turn_wakes_a_few_of_each_class_until_all_are_awake():
    async def awake_after_each_turn():
        wakeups = Wakeups()
        batch = [asyncio.Future() for _ in range(3 * IN_A_TURN)]
        urgent = asyncio.Future()
        for waiter in batch:
            wakeups.add("batch", waiter)
        wakeups.add("interactive", urgent)
        batch[-1].cancel()
        counts = []
        for _ in range(3):
            await asyncio.sleep(0)
            counts.append((urgent.done(), sum(waiter.done() for waiter in batch[:-1])))
        return counts

    expected = [IN_A_TURN, 2 * IN_A_TURN, 3 * IN_A_TURN - 1]
    assert asyncio.run(awake_after_each_turn()) == [(True, count) for count in expected]
