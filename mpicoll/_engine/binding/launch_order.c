/* The one order in which this process launches NCCL work, across all of its groups.
 *
 * NCCL's kernels wait for their peers, so two ranks that launched in different orders would
 * deadlock. A collective joins in the step that queues it, and meets its peers only once it is
 * first. It leaves at the latest when it is concluded, so no exception can leave it behind. */
#include "gpu.h"

static struct node order = {&order, &order};

bool launches_in_program_order;

static Launch *first_in_order(void)
{
    return list_is_empty(&order) ? NULL : OWNER(order.next, Launch, in_order);
}

void order_reset(void)
{
    EACH(at, &order)
        list_remove(at);
}

APART void launches_enlist(Operation *operation)
{
    for (Py_ssize_t index = 0; index < launch_count(operation); index++) {
        Launch *launch = launch_at(operation, index);
        bool is_timed_from_issue = operation->is_blocking || operation->kind != RECV;
        launch->started = is_timed_from_issue ? operation->started : 0;
        launch->timeout = operation->timeout;
        launch->is_blocking = operation->is_blocking;
        launch->operation = operation;
        if (operation->work.is_collective) {
            operation->work.is_gated = launch->plain.block && !list_is_empty(&order);
            list_append(&order, &launch->in_order);
        }
    }
}

PyObject *set_launches(UNUSED PyObject *module, PyObject *args)
{
    Operation *operation;
    PyObject *launches;
    if (!PyArg_ParseTuple(args, "O!O!", &OperationType, &operation, &PyTuple_Type, &launches))
        return NULL;
    bool is_valid = !operation->launches && !operation->is_concluded;
    for (Py_ssize_t index = 0; index < Py_SIZE(launches); index++)
        is_valid &= Py_IS_TYPE(PyTuple_GET_ITEM(launches, index), &LaunchType);
    if (!is_valid)
        return PyErr_Format(PyExc_ValueError, "expected a pending operation's first launches");
    operation->launches = Py_NewRef(launches);
    if (operation->is_held) /* it was queued as a call on the host */
        launches_enlist(operation);
    Py_RETURN_NONE;
}

void order_leave(Launch *launch)
{
    list_remove(&launch->in_order);
    Launch *first = first_in_order();
    if (first && first->plain.block)
        atomic_store_explicit(&first->operation->work.is_gated, false, memory_order_relaxed);
}

APART void launches_conclude(Operation *operation)
{
    bool is_captured = false;
    for (Py_ssize_t index = 0; index < launch_count(operation); index++) {
        order_leave(launch_at(operation, index));
        is_captured |= launch_at(operation, index)->is_captured;
    }
    if (!is_captured || operation->error) /* else a wait has yet to order its stream */
        Py_CLEAR(operation->launches);
}

APART bool launches_are_prompt(const Operation *operation)
{
    const Launch *launch = launch_count(operation) ? launch_at(operation, 0) : NULL;
    return launch && launch->gpu && operation->work.is_collective &&
           (launch->is_captured || launches_in_program_order);
}

PyObject *order_remove(Launch *launch, UNUSED PyObject *nothing)
{
    order_leave(launch);
    Py_RETURN_NONE;
}

PyObject *order_is_first(UNUSED PyObject *module, PyObject *launch)
{
    return PyBool_FromLong(list_is_empty(&order) || (PyObject *)first_in_order() == launch);
}

PyObject *order_join_if_empty(Launch *launch, UNUSED PyObject *nothing)
{
    bool joins = list_is_empty(&order);
    if (joins) {
        launch->is_message = true;
        list_append(&order, &launch->in_order);
    }
    return PyBool_FromLong(joins);
}

PyObject *order_entries(UNUSED PyObject *module, UNUSED PyObject *nothing)
{
    long counts[2] = {0, 0};
    EACH(at, &order)
        counts[OWNER(at, Launch, in_order)->is_message]++;
    return Py_BuildValue("ll", counts[0], counts[1]);
}
