/* A small file in memory, for the relying parties. */
#ifndef FILE_H
#define FILE_H

#include <stdio.h>
#include <stdlib.h>

struct file {
	size_t size;
	char data[16384];
};

static void load(struct file *file, const char *path)
{
	FILE *stream = fopen(path, "rb");

	if (!stream) {
		perror(path);
		exit(1);
	}
	file->size = fread(file->data, 1, sizeof(file->data), stream);
	fclose(stream);
}

#endif
