/**
 * What the API and the plugin share. Nothing here is for other programs: any release may change it.
 */
package io.tenantry.internal;
