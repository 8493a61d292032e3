import multiprocessing

from staging import say


def square(number):
    return number**2


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        say(pool.map(square, [3]))
