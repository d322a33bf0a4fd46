/* A stand-in for the one function of libcuda.so.1 that CuPy does not bind and mpicoll calls. */
enum { SUCCESS = 0, INVALID_VALUE = 1, RELAXED = 2 };

static _Thread_local int capture_mode; /* global, at first */

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int previous = capture_mode;
    if (*mode < 0 || *mode > RELAXED) return INVALID_VALUE;
    capture_mode = *mode;
    *mode = previous;
    return SUCCESS;
}

int standinCaptureMode(void) { return capture_mode; }
