/* A libnvidia-ml.so.1 for tests. Every call reads the file that $NVML_STUB names, so a test can change it at any time.
 *
 * Lines are "KEY VALUE". Device keys start with the device's id: "0.total 1024". A MIG instance has the id
 * 100 * (GPU + 1) + slot. "fail.FUNCTION X" and "ID.fail.FUNCTION X" make a call return the error X, block for as
 * long as X is "hang", or crash if it is "crash". FUNCTION may be "*".
 */
#include <libgen.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <unistd.h>

enum { OK = 0, UNINITIALIZED = 1, INVALID = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, TIMEOUT = 10 };
enum { NO_DEVICE = -1, TEXT = 256, XID_EVENT = 8, RECOVERY_FIELD = 230 };
typedef unsigned long long u64;
typedef void *device;

#define ID(handle) ((int)(intptr_t)(handle) - 1)
#define HANDLE(id) ((device)(intptr_t)((id) + 1))
#define ENTER(id) do { int error = scripted(id, __func__); if (error) return error; } while (0)

static int initialized, registered[64];
static unsigned next_xid;

static int lookup(char *value, const char *format, ...) {
    char key[TEXT], line[2 * TEXT];
    va_list arguments;
    va_start(arguments, format);
    size_t length = vsnprintf(key, sizeof key, format, arguments);
    va_end(arguments);
    FILE *file = getenv("NVML_STUB") ? fopen(getenv("NVML_STUB"), "r") : NULL;
    int found = 0;
    while (file && !found && fgets(line, sizeof line, file))
        if (!strncmp(line, key, length) && line[length] == ' ')
            found = sscanf(line + length + 1, "%255[^\n]", value) == 1;
    if (file) fclose(file);
    return found;
}

static int scripted(int id, const char *function) {
    char value[TEXT];
    while (lookup(value, "%d.fail.%s", id, function) || lookup(value, "%d.fail.*", id) ||
           lookup(value, "fail.%s", function) || lookup(value, "fail.*")) {
        if (!strcmp(value, "crash")) raise(SIGKILL);
        if (strcmp(value, "hang")) return atoi(value);
        usleep(50000);
    }
    return initialized || !strcmp(function, "nvmlInitWithFlags") ? OK : UNINITIALIZED;
}

static int wide(device handle, const char *key, u64 *out) {
    char value[TEXT];
    if (!lookup(value, "%d.%s", ID(handle), key)) return NOT_SUPPORTED;
    *out = strtoull(value, NULL, 10);
    return OK;
}

static int narrow(device handle, const char *key, unsigned *out) {
    u64 value = 0;
    int error = wide(handle, key, &value);
    *out = value;
    return error;
}

static int text(device handle, const char *key, char *out, unsigned size) {
    char value[TEXT];
    if (!lookup(value, "%d.%s", ID(handle), key)) return NOT_SUPPORTED;
    return snprintf(out, size, "%s", value) < (int)size ? OK : TOO_SMALL;
}

static int exists(int id) {
    char value[TEXT];
    return lookup(value, "%d.uuid", id);
}

const char *nvmlErrorString(int error) { return error ? "Stub error" : "Success"; }

int nvmlInitWithFlags(unsigned flags) {
    char value[TEXT];
    (void)flags;
    ENTER(NO_DEVICE);
    while (lookup(value, "xid.%u", next_xid)) next_xid++; /* the driver reports only what happens from now on */
    initialized = 1;
    return OK;
}

int nvmlShutdown(void) { initialized = 0; return OK; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    ENTER(NO_DEVICE);
    for (*count = 0; exists(*count); ++*count) {}
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, device *out) {
    ENTER(index);
    *out = HANDLE(index);
    return exists(index) ? OK : INVALID;
}

int nvmlDeviceGetName(device d, char *out, unsigned size) { ENTER(ID(d)); return text(d, "name", out, size); }
int nvmlDeviceGetUUID(device d, char *out, unsigned size) { ENTER(ID(d)); return text(d, "uuid", out, size); }

int nvmlDeviceGetCudaComputeCapability(device d, unsigned *major, unsigned *minor) {
    ENTER(ID(d));
    narrow(d, "minor", minor);
    return narrow(d, "major", major);
}

struct memory { u64 total, free, used; };
struct memory_v2 { unsigned version; u64 total, reserved, free, used; };

static int memory(device d, struct memory_v2 *out) {
    if (wide(d, "total", &out->total) || wide(d, "reserved", &out->reserved) || wide(d, "used", &out->used))
        return NOT_SUPPORTED;
    out->free = out->total - out->reserved - out->used;
    return OK;
}

int nvmlDeviceGetMemoryInfo_v2(device d, struct memory_v2 *out) {
    ENTER(ID(d));
    return out->version == (sizeof *out | 2 << 24) ? memory(d, out) : INVALID;
}

int nvmlDeviceGetMemoryInfo(device d, struct memory *out) {
    struct memory_v2 full = {0};
    ENTER(ID(d));
    int error = memory(d, &full);
    *out = (struct memory){full.total, full.free, full.used + full.reserved};
    return error;
}

int nvmlDeviceGetUtilizationRates(device d, unsigned *out) { ENTER(ID(d)); return narrow(d, "utilization", out); }

int nvmlDeviceGetTemperature(device d, unsigned sensor, unsigned *out) {
    ENTER(ID(d));
    return sensor == 0 ? narrow(d, "temperature", out) : INVALID;
}

struct temperature { unsigned version, sensor, degrees; };

int nvmlDeviceGetTemperatureV(device d, struct temperature *out) {
    ENTER(ID(d));
    return out->version == (sizeof *out | 1 << 24) && out->sensor == 0 ? narrow(d, "temperature", &out->degrees) : INVALID;
}

int nvmlDeviceGetTemperatureThreshold(device d, unsigned kind, unsigned *out) {
    ENTER(ID(d));
    return kind == 1 ? narrow(d, "slows_at", out) : NOT_SUPPORTED;
}

int nvmlDeviceGetTotalEccErrors(device d, unsigned kind, unsigned counter, u64 *out) {
    ENTER(ID(d));
    return kind == 1 && counter == 0 ? wide(d, "ecc_errors", out) : NOT_SUPPORTED;
}

int nvmlDeviceGetRemappedRows(device d, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    ENTER(ID(d));
    *corrected = *uncorrected = 0;
    narrow(d, "remap_failed", failed);
    return narrow(d, "remap_pending", pending);
}

struct field { uint32_t id, scope; int64_t time, latency; unsigned type, status; u64 value; };

int nvmlDeviceGetFieldValues(device d, int count, struct field *fields) {
    ENTER(ID(d));
    for (struct field *field = fields; field < fields + count; field++) {
        field->type = 1;
        field->status = field->id == RECOVERY_FIELD ? wide(d, "recovery_action", &field->value) : NOT_SUPPORTED;
    }
    return OK;
}

struct process { unsigned pid; u64 used; unsigned gpu_instance, compute_instance; };

int nvmlDeviceGetComputeRunningProcesses_v3(device d, unsigned *count, struct process *out) {
    char value[TEXT];
    unsigned room = *count;
    ENTER(ID(d));
    for (*count = 0; lookup(value, "%d.process.%u", ID(d), *count); ++*count)
        if (*count < room) sscanf(value, "%u %llu", &out[*count].pid, &out[*count].used);
    return *count > room ? TOO_SMALL : OK;
}

int nvmlDeviceGetMigMode(device d, unsigned *current, unsigned *pending) {
    ENTER(ID(d));
    *current = *pending = exists(100 * (ID(d) + 1));
    return OK;
}

int nvmlDeviceGetMaxMigDeviceCount(device d, unsigned *count) { ENTER(ID(d)); *count = 7; return OK; }
int nvmlDeviceGetGpuInstanceId(device d, unsigned *out) { ENTER(ID(d)); *out = ID(d) % 100; return OK; }

int nvmlDeviceGetMigDeviceHandleByIndex(device d, unsigned slot, device *out) {
    ENTER(ID(d));
    *out = HANDLE(100 * (ID(d) + 1) + slot);
    return exists(ID(*out)) ? OK : NOT_FOUND;
}

int nvmlEventSetCreate(void **set) { ENTER(NO_DEVICE); *set = registered; return OK; }

int nvmlDeviceRegisterEvents(device d, u64 kinds, void *set) {
    ENTER(ID(d));
    if (set != registered || ID(d) >= 64) return INVALID;
    registered[ID(d)] = kinds & XID_EVENT;
    return OK;
}

struct event { device device; u64 kind, data; unsigned gpu_instance, compute_instance; };

/* Like the driver, sleep until something happens. Returns the milliseconds to count as waited. */
static unsigned await_change(unsigned milliseconds) {
    static int changes = -1;
    char text[4096];
    if (changes < 0 && getenv("NVML_STUB") && (changes = inotify_init1(IN_CLOEXEC)) >= 0) {
        snprintf(text, sizeof text, "%s", getenv("NVML_STUB"));
        inotify_add_watch(changes, dirname(text), IN_MOVED_TO);
        return 0; /* look again: a change may have come just before */
    }
    struct pollfd watched = {changes, POLLIN, 0};
    return poll(&watched, 1, milliseconds) > 0 && read(changes, text, sizeof text) > 0 ? 1 : milliseconds;
}

int nvmlEventSetWait_v2(void *set, struct event *out, unsigned milliseconds) {
    char value[TEXT];
    int gpu;
    if (set != registered) return INVALID;
    ENTER(NO_DEVICE);
    for (unsigned waited = 0;; waited += await_change(milliseconds - waited)) {
        for (unsigned n = next_xid; lookup(value, "xid.%u", n); n = next_xid) {
            sscanf(value, "%d %llu %u", &gpu, &out->data, &out->gpu_instance);
            out->device = HANDLE(gpu);
            out->kind = XID_EVENT;
            if (__sync_bool_compare_and_swap(&next_xid, n, n + 1) && registered[gpu]) return OK;
        }
        if (waited >= milliseconds) return TIMEOUT;
    }
}
