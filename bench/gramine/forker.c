/* Prints a byte when it has started. It forks once it reads one, and the child prints another. */
#include <sys/wait.h>
#include <unistd.h>

int main(void)
{
	int status;
	pid_t child;
	char byte;

	if (write(STDOUT_FILENO, "s", 1) != 1 || read(STDIN_FILENO, &byte, 1) != 1)
		return 1;
	child = fork();
	if (!child)
		return write(STDOUT_FILENO, "f", 1) != 1;
	return child < 0 || wait(&status) != child || status;
}
