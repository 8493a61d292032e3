from libc.math cimport sqrt


def roots(long count):
    cdef double total = 0
    cdef long index
    for index in range(count):
        total += sqrt(index)
    return total


def released(long count):
    cdef double total = 0
    cdef long index
    with nogil:
        for index in range(count):
            total += sqrt(index)
    return total
